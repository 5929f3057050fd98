"""Build a model of timm or torchvision by name. Runs in a child process."""

from typing import Any

import torch
from torch import nn

from exporters.errors import ModelError
from exporters.sources import PackageSource, parse_arguments
from exporters.spelling import find_closest_match

_DEFAULT_IMAGE_SIZE = 224


def build_package_model(source: PackageSource) -> tuple[nn.Module, torch.Tensor]:
    """Return the module and an example of its default input size. Nothing is downloaded unless an argument asks."""
    args, kwargs = parse_arguments(source.arguments)
    if args:
        raise ModelError(f"{source.package} models take only keyword arguments, as in (num_classes=10)")
    build_model = _build_timm_model if source.package == "timm" else _build_torchvision_model
    module, shape = build_model(source.model_name, kwargs)
    return module, torch.rand(1, *shape)


def _build_timm_model(name: str, kwargs: dict[str, Any]) -> tuple[nn.Module, tuple[int, ...]]:
    import timm

    _require_known_name(name, [*timm.list_models(), *timm.list_models(include_tags=True)], "timm")
    module = timm.create_model(name, **{"exportable": True, **kwargs})
    channel_count, *size = module.pretrained_cfg["input_size"]
    size = kwargs.get("img_size", size)
    return module, (kwargs.get("in_chans", channel_count), *([size, size] if isinstance(size, int) else size))


def _build_torchvision_model(name: str, kwargs: dict[str, Any]) -> tuple[nn.Module, tuple[int, ...]]:
    from torchvision import models

    _require_known_name(name, models.list_models(), "torchvision")
    if name in models.list_models(models.detection) + models.list_models(models.segmentation):
        kwargs = {"weights_backbone": None, **kwargs}  # the default downloads ImageNet weights
    all_weights = models.get_model_weights(name)
    weights = all_weights.verify(kwargs.get("weights")) or all_weights.DEFAULT
    crop_size = getattr(weights.transforms(), "crop_size", [_DEFAULT_IMAGE_SIZE])
    return models.get_model(name, **kwargs), (3, crop_size[0], crop_size[-1])


def _require_known_name(name: str, names: list[str], package: str) -> None:
    if name not in names:
        raise ModelError(f"{package} has no model {name!r}; did you mean {package}:{find_closest_match(name, names)}?")
