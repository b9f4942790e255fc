"""The version of mmicl. Packaging reads it here, and stored results record it."""

__version__ = "0.1.0"
