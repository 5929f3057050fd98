"""Selection of the cases to measure: a model, its inputs and its runtime settings."""
