"""Indexing and querying of images on a device."""
