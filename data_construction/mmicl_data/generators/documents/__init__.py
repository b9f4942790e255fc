"""Generated documents, of which only the demonstrations tell what to read."""
