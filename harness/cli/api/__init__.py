"""The child process of the Python API: runs one command, and returns its results as JSON."""
