"""The order of the rewrites, and the combinations of them that the tuner measures."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import onnx

from exporters.child_process import to_single_line
from exporters.graph.shapes import Shape
from exporters.rewrites.elu import expand_elu
from exporters.rewrites.fuse import fuse_linear
from exporters.rewrites.graph import Graph
from exporters.rewrites.heads import fold_classifier_heads
from exporters.rewrites.lanes import spread_images
from exporters.rewrites.padding import pad_channels
from exporters.rewrites.pixels import fold_pixels
from exporters.rewrites.pools import hoist_max_pools
from exporters.rewrites.read import get_batch_size, read_graph
from exporters.rewrites.selections import absorb_selections
from exporters.rewrites.siblings import merge_siblings
from exporters.rewrites.stacking import stack_images
from exporters.rewrites.winograd import apply_winograd
from exporters.rewrites.write import write_model

RECIPE_COUNT = 10  # the length of `_list_candidates`
MAX_PROPOSALS = 8  # the time budget of the whole search is one minute
MAX_LANE_CHANNELS = 3  # the number of depthwise layers grows quadratically; at 4, folded pixels are faster


@dataclass(frozen=True)
class RewriteRecipe:
    """A selection of optional rewrites. Rewrites that only remove work are part of every recipe."""

    block_size: int  # channels per vector block in the device's kernels
    merge_siblings: bool = False
    pad_channels: bool = False
    pixel_axes: int = 0  # fold pixels into channels: 1 along rows, 2 along rows and columns
    max_lane_channels: int = 0  # layers of up to this many channels run depthwise, on a block of images at a time
    expand_elu: bool = False
    max_stacked_pixels: int = 0  # stack the tile into one image for wide 1x1 convolutions up to this size
    winograd: bool = False

    def describe(self) -> str:
        parts = {
            "merge siblings": self.merge_siblings,
            f"spread images up to {self.max_lane_channels} channels": self.max_lane_channels,
            "fold rows" if self.pixel_axes == 1 else "fold patches": self.pixel_axes,
            f"pad to {self.block_size}": self.pad_channels,
            "expand ELU": self.expand_elu,
            f"stack maps of up to {self.max_stacked_pixels} pixels": self.max_stacked_pixels,
            "Winograd": self.winograd,
        }
        return ", ".join(text for text, enabled in parts.items() if enabled) or "simplify"


@dataclass(frozen=True)
class RewriteResult:
    model: onnx.ModelProto
    batch_multiple: int  # the batch size must be a multiple of this
    applied_rewrites: tuple[str, ...]  # the rewrites that changed the graph


def apply_recipe(model: onnx.ModelProto, recipe: RewriteRecipe, shapes: Mapping[str, Shape]) -> RewriteResult | None:
    """Return an equivalent model, or None if no rewrite applies. `shapes` are the input shapes at the target batch
    size.
    """
    graph = read_graph(model, shapes)
    if graph is None or not (applied_rewrites := _apply_rewrites(graph, recipe, get_batch_size(shapes))):
        return None
    multiple = recipe.block_size if "spread images" in applied_rewrites else 1
    return RewriteResult(write_model(graph, model, shapes, recipe.block_size), multiple, applied_rewrites)


@contextmanager
def record_failure(recipe: RewriteRecipe, failures: list[str]) -> Iterator[None]:
    """Suppress an exception raised while applying `recipe`, and append its description to `failures`."""
    try:
        yield
    except Exception as error:  # every recipe is optional, so an error must not stop the other recipes
        failures.append(to_single_line(f"{recipe.describe()}: {type(error).__name__}: {error}"))


def propose_recipes(
    model: onnx.ModelProto,
    shapes: Mapping[str, Shape],
    block_size: int,
    independent: bool,
    failures: list[str],
    recipe_indices: Sequence[int] | None = None,
) -> list[RewriteRecipe]:
    """Return recipes that produce distinct graphs, most promising first, without the rewrites that do not apply.

    A recipe that raises is omitted and described in `failures`. `recipe_indices` selects among the RECIPE_COUNT
    candidates; the last contains only the rewrites that are common to all.
    """
    original = read_graph(model, shapes)
    if original is None:
        return []
    batch_size = get_batch_size(shapes)
    recipes_by_signature: dict[Hashable, RewriteRecipe] = {}
    effective_recipes: dict[RewriteRecipe, RewriteRecipe] = {}  # maps a candidate to its applied rewrites
    candidates = _list_candidates(block_size, batch_size, independent)
    for index in range(RECIPE_COUNT) if recipe_indices is None else recipe_indices:
        recipe = candidates[index]
        if any(_is_redundant(recipe, *bounds) for bounds in effective_recipes.items()):
            continue
        with record_failure(recipe, failures):
            graph = original.copy()
            applied_rewrites = _apply_rewrites(graph, recipe, batch_size)
            if applied_rewrites:
                recipes_by_signature.setdefault(
                    _compute_graph_signature(graph), _drop_unapplied_rewrites(recipe, applied_rewrites)
                )
            effective_recipes[recipe] = _drop_unapplied_rewrites(recipe, applied_rewrites)
    return list(dict.fromkeys(recipes_by_signature.values()))[:MAX_PROPOSALS]


def _is_redundant(recipe: RewriteRecipe, requested: RewriteRecipe, effective: RewriteRecipe) -> bool:
    """Return True if `recipe` equals `requested` except for rewrites that did not apply, so the graph is the same."""
    return all(value in (getattr(requested, name), getattr(effective, name)) for name, value in vars(recipe).items())


def _apply_rewrites(graph: Graph, recipe: RewriteRecipe, batch_size: int) -> tuple[str, ...]:
    block_size = recipe.block_size
    fuse_step = ("fuse linear layers", True, lambda: fuse_linear(graph, block_size))
    steps: list[tuple[str, object, Callable[[], bool]]] = [
        ("fuse linear layers", True, lambda: fuse_linear(graph, block_size, affine_only=True)),
        ("merge siblings", recipe.merge_siblings, lambda: merge_siblings(graph)),
        ("absorb selections", True, lambda: absorb_selections(graph, block_size)),
        ("pool early", True, lambda: hoist_max_pools(graph)),
        (
            "spread images",
            recipe.max_lane_channels,
            lambda: spread_images(graph, recipe.max_lane_channels, block_size, batch_size),
        ),
        fuse_step,
        ("fold pixels", recipe.pixel_axes, lambda: fold_pixels(graph, block_size, recipe.pixel_axes > 1)),
        ("pad channels", recipe.pad_channels, lambda: pad_channels(graph, block_size)),
        ("expand ELU", recipe.expand_elu, lambda: expand_elu(graph)),
        fuse_step,
        ("fold heads", True, lambda: fold_classifier_heads(graph)),
        ("stack images", recipe.max_stacked_pixels, lambda: stack_images(graph, recipe.max_stacked_pixels)),
        ("Winograd", recipe.winograd, lambda: apply_winograd(graph, block_size)),
    ]
    return tuple(dict.fromkeys([name for name, enabled, step in steps if enabled and step()]))


def _list_candidates(block_size: int, batch_size: int, independent: bool) -> list[RewriteRecipe]:
    """Return the recipe with every rewrite enabled, then variants that change one uncertain choice at a time."""
    full = RewriteRecipe(
        block_size,
        True,
        True,
        pixel_axes=1,
        expand_elu=True,
        max_stacked_pixels=16 if batch_size > 1 else 0,
        winograd=True,
    )
    unfolded = replace(full, pixel_axes=0)
    return [
        replace(full, pixel_axes=2, max_lane_channels=MAX_LANE_CHANNELS if independent else 0),
        replace(full, pixel_axes=2),
        full,
        replace(full, max_stacked_pixels=4 if batch_size > 1 else 0),
        replace(full, max_stacked_pixels=0, winograd=False),
        unfolded,
        replace(unfolded, pad_channels=False),
        replace(full, merge_siblings=False),
        replace(full, expand_elu=False),
        RewriteRecipe(block_size),
    ]


def _drop_unapplied_rewrites(recipe: RewriteRecipe, applied_rewrites: tuple[str, ...]) -> RewriteRecipe:
    return RewriteRecipe(
        recipe.block_size,
        merge_siblings="merge siblings" in applied_rewrites,
        pad_channels="pad channels" in applied_rewrites,
        pixel_axes=recipe.pixel_axes if "fold pixels" in applied_rewrites else 0,
        max_lane_channels=recipe.max_lane_channels if "spread images" in applied_rewrites else 0,
        expand_elu="expand ELU" in applied_rewrites,
        max_stacked_pixels=recipe.max_stacked_pixels if "stack images" in applied_rewrites else 0,
        winograd="Winograd" in applied_rewrites,
    )


def _compute_graph_signature(graph: Graph) -> Hashable:
    """Return a key that is equal for graphs with the same operators and shapes."""
    return tuple(
        (node.kind, node.op, node.filter.geometry, graph.shapes.get(node.output)) for node in graph.list_nodes()
    )
