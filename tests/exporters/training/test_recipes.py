from dataclasses import replace

import numpy as np
import pytest
import torch

from exporters.training import recipes
from exporters.training.engine import augment_images


def test_iotnet_learning_rate_drops_at_published_epochs():
    recipe = recipes.get_default_recipe("iotnet", "CIFAR-10")
    rates = [recipe.compute_learning_rate(epoch / 200) for epoch in (0, 59, 60, 119, 120, 160, 199)]
    assert rates == pytest.approx([0.1, 0.1, 0.02, 0.02, 0.004, 0.0008, 0.0008])


def test_one_cycle_rate_rises_to_maximum_and_decays_to_zero():
    assert [recipes.ONE_CYCLE.compute_learning_rate(progress) for progress in (0, 0.3, 0.65, 1)] == pytest.approx(
        [0.004, 0.1, 0.05, 0]
    )


def test_default_recipe_matches_paper_of_architecture():
    svhn = recipes.get_default_recipe("mobilenet", "SVHN")
    assert (svhn.optimiser, svhn.compute_learning_rate(0), svhn.compute_learning_rate(0.99), svhn.shift) == (
        "adam",
        0.001,
        0.001,
        0,
    )
    for architecture in ("munet", "munet-wide", "shufflenet-1x"):
        recipe = recipes.get_default_recipe(architecture, "CIFAR-100")
        assert (recipe.epochs, recipe.weight_decay, recipe.shift, recipe.flip) == (300, 1e-4, 4, True)


@pytest.mark.parametrize("architecture", ["iotnet", "munet", "gapcnn", None])
def test_default_recipe_flips_only_cifar(architecture):
    flips = [recipes.get_default_recipe(architecture, kind).flip for kind in ("CIFAR-10", "SVHN", "GTSRB", None)]
    assert flips == [True, False, False, False]


@pytest.mark.parametrize("padding", ["reflect", "constant"])
def test_augmentation_produces_exactly_all_shifts_and_flips(padding):
    torch.manual_seed(0)
    image = np.random.default_rng(0).integers(1, 256, (3, 8, 10), np.uint8)
    padded = np.pad(image, [(0, 0), (4, 4), (4, 4)], padding)
    crops = [padded[:, y : y + 8, x : x + 10] for y in range(9) for x in range(9)]
    expected = {crop[:, :, ::direction].tobytes() for crop in crops for direction in (1, -1)}
    recipe = replace(recipes.IOTNET, flip=True, padding=padding)
    batch = augment_images(torch.from_numpy(image).repeat(3000, 1, 1, 1), recipe)
    assert {augmented.numpy().tobytes() for augmented in batch} == expected
