"""Exporting a model for others, and importing theirs."""
