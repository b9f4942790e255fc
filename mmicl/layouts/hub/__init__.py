"""Data sets in Hugging Face's form."""
