"""Trying the ways of answering on a user's labelled rows, and keeping the best."""
