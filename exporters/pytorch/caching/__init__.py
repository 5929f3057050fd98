"""Reuse of exports whose dependencies have not changed."""
