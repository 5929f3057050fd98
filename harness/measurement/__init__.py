"""Timing, memory, output checks and statistics, shared by all commands."""
