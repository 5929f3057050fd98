"""Storage, analysis and presentation of benchmark results."""
