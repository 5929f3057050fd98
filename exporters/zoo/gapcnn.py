"""GAP-CNN and the classic CNN that it is compared with (Diana et al., Electronics 2020)."""

from torch import nn

from exporters.zoo.catalog import ZooSpec
from exporters.zoo.layers import Classifier, chain_layers, create_conv, create_global_pool

_DROPOUT_RATE = 0.5  # the paper gives no rate


def _create_stages() -> dict[str, nn.Module]:
    return {
        f"stage{number}": chain_layers(
            conv=create_conv(in_channels, out_channels, 3, bias=True),
            relu=nn.ReLU(),
            bn=nn.BatchNorm2d(out_channels),
            pool=nn.MaxPool2d(2),
        )
        for number, (in_channels, out_channels) in enumerate(((3, 32), (32, 64)), 1)
    }


def build_gapcnn(spec: ZooSpec, class_count: int) -> Classifier:
    return Classifier(chain_layers(**_create_stages(), **create_global_pool()), 64, class_count)


def build_classic_cnn(spec: ZooSpec, class_count: int) -> Classifier:
    body = chain_layers(
        **_create_stages(),
        flatten=nn.Flatten(),
        linear1=nn.Linear(64 * 8 * 8, 384),
        relu1=nn.ReLU(),
        dropout=nn.Dropout(_DROPOUT_RATE),
        linear2=nn.Linear(384, 196),
        relu2=nn.ReLU(),
    )
    return Classifier(body, 196, class_count, dropout=_DROPOUT_RATE)
