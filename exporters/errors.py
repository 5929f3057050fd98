"""Exceptions raised during model preparation."""

import re

_MISSING_KERNEL_PATTERN = re.compile(r"Could not find an implementation for (\w+)\(\d+\) node with name '(.*?)'")


class ModelError(Exception):
    """A model argument or file is invalid. The message is one line with the cause, the location and the remedy."""


class UnnamedInputError(ModelError):
    """A shape or value has no input name, and the model does not have exactly one input."""


class ExportError(Exception):
    """A valid request failed for one model. The remaining models can still be processed."""


def describe_missing_kernel(error: Exception) -> str | None:
    """Return the message for an onnxruntime `error` that reports a missing kernel, or None for any other error."""
    if not (match := _MISSING_KERNEL_PATTERN.search(str(error))):
        return None
    return (
        f"onnxruntime has no CPU kernel for {match[1]} (node {match[2]!r}) with this model's data types; "
        "export the model in float32"
    )
