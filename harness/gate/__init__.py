"""The regression gate: `bench baseline` and `bench check`."""
