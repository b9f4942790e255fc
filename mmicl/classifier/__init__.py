"""Labelled examples in, labels out."""
