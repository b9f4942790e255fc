"""The records, their formats, the one renderer, and choosing demonstrations and labels."""
