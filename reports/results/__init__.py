"""Stored formats: schemas, storage, merging and comparability."""
