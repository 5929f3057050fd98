"""Resolution of a model's batch size, by trial runs and graph edits."""
