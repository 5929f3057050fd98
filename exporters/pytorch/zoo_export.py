"""Export the zoo with seeded weights. Runs in a child process."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from exporters import cache, metadata
from exporters.counting import graph_costs
from exporters.graph.onnx_file import MODEL_FILENAME
from exporters.pytorch.export import export_module
from exporters.pytorch.zoo_cache import ZooExport
from exporters.zoo.catalog import IMAGE_SHAPE, INPUT_NAME, ZooSpec
from exporters.zoo.networks import build_network

CALIBRATION_IMAGE_COUNT = 16  # gives 64 values per channel even for a 2x2 feature map
MIN_VARIANCE = 1e-4  # a dead ReLU channel has variance 0, and would amplify any later nonzero value


def build_untrained_network(spec: ZooSpec) -> nn.Module:
    """Return a seeded network with calibrated BatchNorm statistics, so that no activation becomes denormal."""
    torch.manual_seed(0)
    network = build_network(spec).eval()
    batch_norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [layer.register_forward_pre_hook(_calibrate_batch_norm) for layer in batch_norms]
    # Compute in float64, so that rounding to float32 removes differences between processors and thread counts.
    with torch.no_grad():
        network.double()(torch.rand(CALIBRATION_IMAGE_COUNT, *IMAGE_SHAPE).double())
    for hook in hooks:
        hook.remove()
    return network.float()


def _calibrate_batch_norm(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    assert isinstance(layer, nn.BatchNorm2d) and layer.running_mean is not None and layer.running_var is not None
    variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
    layer.running_mean.copy_(mean)
    layer.running_var.copy_(variance.clamp(min=MIN_VARIANCE))
    layer.weight.uniform_(0.75, 1.25)
    layer.bias.uniform_(-0.25, 0.25)


def export_networks(jobs: list[tuple[ZooSpec, Path]]) -> None:
    """Export and count each network into its cache entry. All share one process, since torch is slow to import."""
    torch.set_num_threads(1)  # the layers are too small to benefit from more threads
    for spec, entry_directory in jobs:
        with cache.create_temp_directory() as staging_directory:
            path = staging_directory / MODEL_FILENAME
            properties = {metadata.ZOO_KEY: spec.name, metadata.TRAINED_KEY: "false"}
            export_module(build_untrained_network(spec), {INPUT_NAME: (1, *IMAGE_SHAPE)}, path, properties)
            counts = graph_costs.count_graph(path, {INPUT_NAME: np.zeros((1, *IMAGE_SHAPE), np.float32)}, 1)
            cache.write_record(staging_directory, ZooExport(cache.hash_file(path), counts))
            cache.publish_entry(staging_directory, entry_directory)
