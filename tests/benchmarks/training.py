"""Times an epoch of `bench train` against a plain PyTorch loop with the same model, batch size and augmentation.

The loops alternate in short slices, so that drift affects all equally. Each has its own process, since the training
engine reconfigures malloc. The images are noise, since their values do not affect the time.
"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from exporters.datasets import Split
from exporters.training import recipes
from exporters.training.engine import NormalizedNetwork, TrainingEngine, iter_batches, select_compute_config
from exporters.training.planning import create_full_subset
from exporters.zoo.catalog import get_zoo_spec
from exporters.zoo.networks import build_network

EPOCH_IMAGE_COUNT = 50_000  # CIFAR-10's
SLICE_SECONDS = 0.4
MEAN, STD = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)
LOOP_NAMES = ("bench train", "bench train --float32", "plain, channels-last", "plain")

steps = None  # the step generator of the loop that this process runs


def iter_engine_steps(network, recipe, split, float32, architecture):
    engine = TrainingEngine(
        NormalizedNetwork(network, MEAN, STD), recipe, select_compute_config(float32, False, architecture)
    )
    for epoch in itertools.count():
        for images, labels in iter_batches(create_full_subset(split).shuffle_rows(epoch), recipe.batch):
            yield engine.train_batch(images, labels, recipe.rate)


def iter_plain_steps(network, recipe, split, layout):
    """Yield the loss of each step of a plain loop. Normalization and padding happen once, before the timing."""
    device = select_compute_config(True, is_user_network=False).device
    data = (torch.tensor(split.images) / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    data = torch.nn.functional.pad(data, [recipe.shift] * 4, mode=recipe.padding)
    labels = torch.tensor(split.labels)
    network.to(device, memory_format=layout)
    optimizer = torch.optim.SGD(network.parameters(), recipe.rate, 0.9, weight_decay=recipe.weight_decay, nesterov=True)
    while True:
        for indices in torch.randperm(len(data)).split(recipe.batch):
            images = data[indices]
            if recipe.shift:
                corners = torch.randint(2 * recipe.shift + 1, (len(indices), 2)).tolist()
                images = torch.stack([images[index, :, y : y + 32, x : x + 32] for index, (y, x) in enumerate(corners)])
            images = torch.where(torch.rand(len(indices), 1, 1, 1) < 0.5, images.flip(3), images)
            scores = network(images.to(device).contiguous(memory_format=layout))
            loss = torch.nn.functional.cross_entropy(scores, labels[indices].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()


def start_loop(loop_name, model, split):
    global steps
    spec = get_zoo_spec(model)
    network, recipe = build_network(spec), recipes.get_default_recipe(spec.architecture, "CIFAR-10")
    if loop_name.startswith("bench"):
        steps = iter_engine_steps(network, recipe, split, "float32" in loop_name, spec.architecture)
    else:
        steps = iter_plain_steps(
            network, recipe, split, torch.channels_last if "last" in loop_name else torch.contiguous_format
        )
    next(steps)
    return recipe.batch


def time_slice():
    """Run training steps for SLICE_SECONDS, and return the seconds per step."""
    start_time = time.perf_counter()
    for step_count, _ in enumerate(steps, 1):
        if (elapsed_seconds := time.perf_counter() - start_time) >= SLICE_SECONDS:
            return elapsed_seconds / step_count


def compare_loops(model, split, pools, seconds):
    for loop_name, pool in pools.items():
        batch_size = pool.submit(start_loop, loop_name, model, split).result()
    step_seconds_by_loop = {loop_name: [] for loop_name in LOOP_NAMES}
    rng, deadline = np.random.default_rng(0), time.monotonic() + seconds
    while time.monotonic() < deadline:
        for loop_name in rng.permutation(LOOP_NAMES):
            step_seconds_by_loop[loop_name].append(pools[loop_name].submit(time_slice).result())
    round_count = len(step_seconds_by_loop[LOOP_NAMES[0]])
    print(f"{model}, {round_count} rounds; training steps for {EPOCH_IMAGE_COUNT:,} images, without scoring")
    for loop_name, step_seconds in step_seconds_by_loop.items():
        ratio = statistics.median(np.divide(step_seconds, step_seconds_by_loop[LOOP_NAMES[0]]))
        epoch_seconds = statistics.median(step_seconds) * EPOCH_IMAGE_COUNT / batch_size
        print(f"  {loop_name:24}{epoch_seconds:7.1f} s  {ratio:.2f}x the time of {LOOP_NAMES[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["iotnet-3-2-k0.68", "gapcnn"], metavar="MODEL")
    parser.add_argument("--seconds", type=float, default=30, help="timing duration per model")
    arguments = parser.parse_args()
    compute_config = select_compute_config(False, is_user_network=False)
    print(f"bench train runs on the {compute_config}, {torch.get_num_threads()} threads")
    pools = {loop_name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for loop_name in LOOP_NAMES}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        split = Split("train", Path(directory, "images.npy"), Path(directory, "labels.npy"), ("",) * 80 * 128)
        rng = np.random.default_rng(0)
        np.save(split.images_file, rng.integers(0, 256, (len(split), 3, 32, 32), np.uint8))
        np.save(split.labels_file, rng.integers(0, 10, len(split)))
        for model in arguments.models:
            compare_loops(model, split, pools, arguments.seconds)


if __name__ == "__main__":
    main()
