"""Per-layer latency."""
