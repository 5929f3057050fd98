"""Models derived from a prepared model: rewritten, quantized, converted or with a feature output."""
