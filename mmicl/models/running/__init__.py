"""Scoring and generating with a stock language model."""
