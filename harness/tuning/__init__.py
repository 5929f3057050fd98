"""`bench tune`: the search for the fastest or smallest way to run a model on a device."""
