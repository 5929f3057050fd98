"""Execution of model files on local and SSH devices."""
