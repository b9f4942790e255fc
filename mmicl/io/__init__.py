"""Files, text, tables, images and progress. Nothing here knows of episodes."""
