"""Compiles a float32 CNN to a shared library with Halide. See docs/compiled.md."""
