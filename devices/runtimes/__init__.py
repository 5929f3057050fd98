"""Descriptions of the inference runtimes, and their installation on a device."""
