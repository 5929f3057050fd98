"""Byte streams to an agent process, local or over SSH."""
