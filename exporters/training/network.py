"""Build the initial network of a training, with a classifier head that matches the class count."""

from pathlib import Path

import torch
from torch import nn

from exporters.datasets.records import abbreviate_list
from exporters.errors import ModelError
from exporters.pytorch.checkpoints import select_state_dict
from exporters.sources import FunctionSource
from exporters.training.recipes import TrainingRecipe
from exporters.zoo.catalog import ZooSpec
from exporters.zoo.networks import build_network


def build_initial_network(
    source: ZooSpec | FunctionSource,
    shape: tuple[int, ...],
    class_count: int,
    recipe: TrainingRecipe,
    weights: Path | None,
) -> nn.Module:
    network = (
        build_network(source, class_count)
        if isinstance(source, ZooSpec)
        else _build_user_network(source, shape, class_count)
    )
    if recipe.he_weights:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
    if weights:
        _load_body(network, weights)
    return network


def _find_head(network: nn.Module) -> tuple[str, nn.Linear]:
    """Return the name and module of the last linear layer."""
    linear_layers = [(name, layer) for name, layer in network.named_modules() if name and isinstance(layer, nn.Linear)]
    if not linear_layers:
        raise ModelError(
            "the model has no linear layer to replace with a new head; the last layer must be an nn.Linear"
        )
    return linear_layers[-1]


def _build_user_network(source: FunctionSource, shape: tuple[int, ...], class_count: int) -> nn.Module:
    from exporters.pytorch import user_models  # slow to import, and not needed for zoo networks

    source_name = f"{source.path}:{source.name}"
    try:
        with user_models.call_builder(source) as returned:
            network = returned[0] if isinstance(returned, tuple | list) and returned else returned
            if not isinstance(network, nn.Module):
                raise ModelError(f"{source_name} returned {type(network).__name__}; expected a torch.nn.Module")
            if not _has_class_outputs(network.cpu(), shape, class_count):
                name, head = _find_head(network)
                network.set_submodule(name, nn.Linear(head.in_features, class_count))
            if not _has_class_outputs(network, shape, class_count):
                raise ModelError(f"{source_name} must output one tensor with {class_count} scores per image")
    except ModelError:
        raise
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        shape_text = "x".join(map(str, shape))
        raise ModelError(
            f"cannot build {source_name} and run it on {shape_text} images: {user_models.describe_exception(error)}"
        ) from error
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise ModelError(f"{source_name} has no trainable parameters")
    return network


@torch.no_grad()
def _has_class_outputs(network: nn.Module, shape: tuple[int, ...], class_count: int) -> bool:
    output = network.eval()(torch.zeros(2, *shape))
    return isinstance(output, torch.Tensor) and output.shape == (2, class_count)


def _load_body(network: nn.Module, weights_path: Path) -> None:
    """Load every layer except the head. A missing layer is an error: it would silently keep random weights."""
    head_prefix, model_state = f"{_find_head(network)[0]}.", network.state_dict()
    loaded_state = select_state_dict(weights_path, model_state)
    body_state = {name: tensor for name, tensor in loaded_state.items() if not name.startswith(head_prefix)}
    names = [
        name
        for name in model_state | body_state
        if not name.startswith(head_prefix) and not name.endswith("num_batches_tracked")
    ]
    shapes = {name: [getattr(state.get(name), "shape", None) for state in (model_state, body_state)] for name in names}
    if mismatches := [name for name, (expected, actual) in shapes.items() if expected != actual]:
        raise ModelError(
            f"the weights in {weights_path} do not match the model at {abbreviate_list(mismatches)}; "
            "use weights of the same architecture"
        )
    network.load_state_dict(body_state, strict=False)
