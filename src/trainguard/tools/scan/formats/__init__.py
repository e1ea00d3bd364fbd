"""One reader for each format of manifest."""
