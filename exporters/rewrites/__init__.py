"""Exact rewrites that make an ONNX graph faster on onnxruntime. See docs/rewrites.md."""

from exporters.rewrites.independence import find_independent_batch_axes
from exporters.rewrites.recipes import (
    RECIPE_COUNT,
    RewriteRecipe,
    RewriteResult,
    apply_recipe,
    propose_recipes,
    record_failure,
)

__all__ = [
    "RECIPE_COUNT",
    "RewriteRecipe",
    "RewriteResult",
    "apply_recipe",
    "find_independent_batch_axes",
    "propose_recipes",
    "record_failure",
]
