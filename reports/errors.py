"""Exceptions of the reports package."""


class ResultsError(Exception):
    """A file cannot be read or written. The message gives the path, the cause and the next step."""
