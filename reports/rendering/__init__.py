"""Rendering of tables as terminal text, Markdown and LaTeX."""
