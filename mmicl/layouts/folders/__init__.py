"""Folders of images, with their labels or boxes."""
