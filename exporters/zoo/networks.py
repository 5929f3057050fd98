"""Build the PyTorch module for a ZooSpec."""

from exporters.zoo import baselines, gapcnn, iotnet, munet
from exporters.zoo.catalog import ZooSpec
from exporters.zoo.layers import Classifier

_BUILDERS = {
    "iotnet": iotnet.build_iotnet,
    "iotnet3x3": iotnet.build_iotnet,
    "munet": munet.build_munet,
    "munet-wide": munet.build_munet,
    "munet-u1": munet.build_munet,
    "munet-u3": munet.build_munet,
    "munet-single": munet.build_munet_single,
    "mobilenet-1x": baselines.build_mobilenet_1x,
    "shufflenet-1x": baselines.build_shufflenet_1x,
    "gapcnn": gapcnn.build_gapcnn,
    "classic-cnn": gapcnn.build_classic_cnn,
}


def build_network(spec: ZooSpec, classes: int | None = None) -> Classifier:
    """Return a trainable network with PyTorch's default initialization, drawn from the global generator."""
    return _BUILDERS.get(spec.architecture, baselines.build_staged_baseline)(spec, classes or spec.classes)
