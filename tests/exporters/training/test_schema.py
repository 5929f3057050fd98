"""The keys of training.json and checkpoint.pt equal those in the stored version-1 files."""

import json
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from exporters.training import records, saving, schema
from exporters.training.directory import TrainingDirectory
from exporters.training.engine import ComputeConfig, NormalizedNetwork, TrainingEngine
from exporters.training.recipes import TrainingRecipe
from exporters.zoo.catalog import get_zoo_spec
from exporters.zoo.networks import build_network

VERSION_1_DIRECTORY = Path(__file__).parents[2] / "harness/stored/version-1"


@pytest.mark.parametrize("name", ["trained", "unfinished"])
def test_version_1_record_round_trips_unchanged(name, tmp_path):
    TrainingDirectory(tmp_path).write_record(TrainingDirectory(VERSION_1_DIRECTORY / name).read_record())
    expected = json.loads((VERSION_1_DIRECTORY / name / "training.json").read_bytes())
    assert json.loads((tmp_path / "training.json").read_bytes()) == expected


def test_version_1_checkpoint_round_trips_unchanged(tmp_path):
    directory = TrainingDirectory(VERSION_1_DIRECTORY / "unfinished")
    record = directory.read_record()
    network = build_network(get_zoo_spec(record.plan.model), len(record.classes))
    engine = TrainingEngine(NormalizedNetwork(network, record.mean, record.std), record.plan.recipe, ComputeConfig())
    saving.save_checkpoint(engine, saving.restore_checkpoint(engine, directory), TrainingDirectory(tmp_path))

    expected, actual = (torch.load(path / "checkpoint.pt", weights_only=True) for path in (directory.path, tmp_path))
    assert actual.keys() == expected.keys()
    assert (actual["version"], actual["history"]) == (expected["version"], expected["history"])
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)
    torch.testing.assert_close(actual["optimiser"]["state"], expected["optimiser"]["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("internal_class", "stored_class"),
    [
        (records.TrainingRecord, schema.StoredTrainingRecord),
        (records.TrainingPlan, schema.StoredTrainingPlan),
        (records.TrainingOptions, schema.StoredTrainingOptions),
        (records.EpochResult, schema.StoredEpoch),
        (TrainingRecipe, schema.StoredTrainingRecipe),
    ],
)
def test_every_internal_field_has_stored_key(internal_class, stored_class):
    assert {field.name for field in fields(internal_class)} == stored_class.model_fields.keys()
