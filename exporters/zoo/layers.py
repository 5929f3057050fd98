"""Layers and containers that several zoo networks use."""

from collections import OrderedDict

from torch import Tensor, nn

Size = int | tuple[int, int]


def chain_layers(**layers: nn.Module | None) -> nn.Sequential:
    """Return a Sequential of `layers`, omitting those that are None. The keywords become the ONNX node names."""
    return nn.Sequential(OrderedDict((name, layer) for name, layer in layers.items() if layer is not None))


def create_conv(
    in_channels: int, out_channels: int, kernel: Size, stride: Size = 1, groups: int = 1, bias: bool = False
) -> nn.Conv2d:
    """Return a convolution padded to preserve the spatial size at stride 1."""
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = ((height - 1) // 2, (width - 1) // 2)
    return nn.Conv2d(in_channels, out_channels, kernel, stride, padding, groups=groups, bias=bias)


def create_conv_bn(
    in_channels: int, out_channels: int, kernel: Size, stride: Size = 1, groups: int = 1, relu: bool = True
) -> nn.Sequential:
    return chain_layers(
        conv=create_conv(in_channels, out_channels, kernel, stride, groups),
        bn=nn.BatchNorm2d(out_channels),
        relu=nn.ReLU() if relu else None,
    )


def create_global_pool() -> dict[str, nn.Module]:
    return {"global_pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}


class Classifier(nn.Module):
    """`body` maps an image to a vector of length `features`, and `head` maps that vector to class scores."""

    def __init__(self, body: nn.Sequential, features: int, class_count: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.features = features
        self.body = body
        self.head = chain_layers(
            dropout=nn.Dropout(dropout) if dropout else None, linear=nn.Linear(features, class_count)
        )

    def forward(self, image: Tensor) -> Tensor:
        scores: Tensor = self.head(self.body(image))
        return scores


class Residual(nn.Module):
    """Adds the outputs of `main` and `shortcut` for the same input."""

    def __init__(self, main: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.main = main
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.main(x) + self.shortcut(x)
        return total
