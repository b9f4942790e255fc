"""Scoring rules. They read saved predictions, and need no model."""
