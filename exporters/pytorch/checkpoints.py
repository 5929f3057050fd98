"""Find a module's weights in a checkpoint, without executing code from the file."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from exporters.child_process import to_single_line
from exporters.errors import ExportError, ModelError
from exporters.sources import split_weights_path

StateDict = dict[str, Any]

_MAX_NESTING_DEPTH = 4
_SAVE_ADVICE = "save it with torch.save(model.state_dict(), FILE)"
# Checkpoints in the format before PyTorch 1.6 cannot be scanned for the globals that they reference.
_COMMON_GLOBALS = (
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "argparse.Namespace",
)


class _IgnoredObject:
    """Replaces each class or function that a checkpoint references and that is not needed to build a tensor."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_weights(module: nn.Module, weights: Path) -> None:
    state = select_state_dict(weights, module.state_dict())
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ExportError(f"the weights in {weights} do not fit the model: {to_single_line(error)}") from error


def select_state_dict(weights: Path, model_state: StateDict) -> StateDict:
    """Return the state dict in `weights` (FILE or FILE:KEY) that best matches `model_state`, without key prefixes.

    Raise ModelError if several different ones match equally well.
    """
    path, selected_key = split_weights_path(weights)
    state_dicts = dict(_iter_state_dicts(_read_checkpoint(path)))
    if not state_dicts:
        raise ModelError(f"{path} contains no state dict, or cannot be loaded safely; {_SAVE_ADVICE}")
    candidates = {
        ".".join(filter(None, (key, prefix.rstrip(".")))): _remove_prefix(state, prefix)
        for key, state in state_dicts.items()
        for prefix in _find_prefixes(state, model_state)
    }
    if selected_key is not None:
        candidates = _filter_candidates(candidates, selected_key, path)
    scores = {key: _count_matches(state, model_state) for key, state in candidates.items()}
    best_keys = [key for key in candidates if scores[key] == max(scores.values())]
    state = candidates[best_keys[0]]
    if scores[best_keys[0]] and not all(_has_equal_weights(state, candidates[key], model_state) for key in best_keys):
        choices = " or ".join(f"--weights {path}:{key or '.'}" for key in best_keys)
        raise ModelError(f"{path} has {len(best_keys)} state dicts that fit the model; choose one with {choices}")
    return state


def _filter_candidates(candidates: dict[str, StateDict], selected_key: str, path: Path) -> dict[str, StateDict]:
    exact_key = selected_key.strip(".")  # "." selects the top level
    if exact_key in candidates:
        return {exact_key: candidates[exact_key]}
    if nested := {key: state for key, state in candidates.items() if key.startswith(f"{exact_key}.")}:
        return nested
    keys = ", ".join(key or "." for key in candidates)
    raise ModelError(f"{path} has no state dict under {selected_key!r}; use one of: {keys}")


def _read_checkpoint(path: Path) -> object:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # the JSON header follows its 64-bit length
    if is_safetensors and not zipfile.is_zipfile(path):
        import safetensors.torch

        try:
            return safetensors.torch.load(path.read_bytes())
        except safetensors.SafetensorError as error:
            raise ModelError(f"{path} is not a complete safetensors file ({error}); copy it again") from error
    try:
        names = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else _COMMON_GLOBALS
        )
        with torch.serialization.safe_globals([(_IgnoredObject, name) for name in names]), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, TypeError, OSError) as error:
        raise ModelError(
            f"{path} is corrupt or contains objects other than tensors, so it cannot be loaded safely; {_SAVE_ADVICE}"
        ) from error


def _iter_state_dicts(value: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    """Yield the dotted key and the contents of each mapping that directly contains a tensor."""
    if not isinstance(value, Mapping) or len(keys) > _MAX_NESTING_DEPTH:
        return
    if any(isinstance(item, torch.Tensor) for item in value.values()):
        has_text_keys = isinstance(value, dict) and all(isinstance(key, str) for key in value)
        yield ".".join(keys), value if has_text_keys else {str(key): item for key, item in value.items()}  # type: ignore[misc]
    for key, item in value.items():
        if isinstance(key, str):  # an optimizer's per-parameter state has integer keys
            yield from _iter_state_dicts(item, (*keys, key))


def _find_prefixes(state: StateDict, model_state: StateDict) -> list[str]:
    """Return each prefix, such as `model.`, under which `state` has the first key of `model_state`, or else [""]."""
    first_name = next(iter(model_state), "")
    return [name.removesuffix(first_name) for name in state if f".{name}".endswith(f".{first_name}")] or [""]


def _remove_prefix(state: StateDict, prefix: str) -> StateDict:
    if not prefix:
        return state  # keeps the `_metadata` attribute, with which modules convert older versions of their state
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _count_matches(state: StateDict, model_state: StateDict) -> int:
    return sum(
        name in state and getattr(state[name], "shape", None) == getattr(value, "shape", None)
        for name, value in model_state.items()
    )


def _has_equal_weights(first: StateDict, second: StateDict, model_state: StateDict) -> bool:
    return first is second or all(
        isinstance(second.get(name), torch.Tensor) and torch.equal(first[name], second[name])
        for name in model_state
        if isinstance(first.get(name), torch.Tensor)
    )
