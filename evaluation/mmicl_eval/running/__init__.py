"""Evaluating: asking a model, and saving its results."""
