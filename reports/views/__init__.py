"""The tables and notes that each command prints."""
