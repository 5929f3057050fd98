import argparse
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from exporters.errors import ModelError
from exporters.pytorch.checkpoints import load_weights


def create_state(value, prefix=""):
    return {f"{prefix}weight": torch.full((2, 3), value), f"{prefix}bias": torch.zeros(2)}


def load_value(weights):
    module = nn.Linear(3, 2)
    load_weights(module, Path(weights))
    return module.weight[0, 0].item()


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "checkpoint",
    [
        {"state_dict": create_state(0.5), "args": argparse.Namespace(rate=0.1)},
        {"model": create_state(0.5), "accuracy": np.float64(0.9), "losses": np.zeros(3)},
        {"state_dict": create_state(0.5, "model.") | {"loss.scale": torch.ones(1)}},
        {"net": create_state(0.5, "module._orig_mod."), "best": torch.ones(1)},
    ],
)
def test_state_dict_is_found(tmp_path, checkpoint, is_zip):
    torch.save(checkpoint, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zip)
    assert load_value(tmp_path / "w.pt") == 0.5


def test_safetensors_file_is_loaded_unless_truncated(tmp_path):
    path = tmp_path / "w.safetensors"
    safetensors.torch.save_file(create_state(0.5), path)
    assert load_value(path) == 0.5
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ModelError, match="not a complete safetensors"):
        load_value(path)


@pytest.mark.parametrize(
    "checkpoint",
    [{"model": create_state(0.5), "ema": create_state(2.0)}, create_state(0.5, "model.") | create_state(2.0, "ema.")],
)
def test_several_matching_state_dicts_require_a_key(tmp_path, checkpoint):
    torch.save(checkpoint, tmp_path / "w.pt")
    with pytest.raises(ModelError, match=r"w\.pt:model or --weights .*w\.pt:ema"):
        load_value(tmp_path / "w.pt")
    assert [load_value(tmp_path / f"w.pt:{key}") for key in ("model", "ema")] == [0.5, 2.0]


def test_callable_beside_the_weights_is_not_called(tmp_path):
    class FileCopyingPickle:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    torch.save({"model": create_state(0.5), "hook": FileCopyingPickle()}, tmp_path / "w.pt")
    assert load_value(tmp_path / "w.pt") == 0.5
    assert not (tmp_path / "ran").exists()
