"""Figures that are derived from stored samples. These modules import neither NumPy nor SciPy."""
