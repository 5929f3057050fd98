"""Creates the rewritten graphs in child processes, so that a crash or a timeout costs only one candidate."""

from pathlib import Path

from exporters import child_process
from exporters.errors import ExportError
from exporters.model import HashedFile, Model
from exporters.rewrites import RECIPE_COUNT
from exporters.variants.candidates import GraphVariants

REWRITE_FUNCTION = "exporters.variants.candidates:write_rewritten_variants"


def create_variants(model: Model, block_size: int, output_directory: Path) -> GraphVariants:
    """Apply all recipes in one process. If that process fails, apply each recipe in a separate process."""
    failures: list[str] = []

    def apply_recipes(recipe_indices: list[int] | None, directory_name: str) -> GraphVariants | None:
        directory = output_directory / directory_name
        directory.mkdir()
        try:
            result: GraphVariants = child_process.call_function(
                REWRITE_FUNCTION, model, block_size, directory, recipe_indices
            )
        except ExportError as error:
            failures.append(str(error))
            return None
        failures.extend(result.failures)
        return result

    if all_variants := apply_recipes(None, "all"):
        return all_variants
    failures.clear()
    common = apply_recipes([RECIPE_COUNT - 1], "common")
    if common is None:  # every recipe contains these rewrites, so only the runner's settings remain to tune
        analysis = apply_recipes([], "none")
        return GraphVariants([], analysis.output_axes if analysis else None, failures)
    results = [*(apply_recipes([index], str(index)) for index in range(RECIPE_COUNT - 1)), common]
    graphs = {HashedFile.from_path(graph.path).sha256: graph for result in results if result for graph in result.graphs}
    return GraphVariants(list(graphs.values()), common.output_axes, failures)


def quantize_model(model: Model, calibration_path: Path, reduces_range: bool, output_directory: Path) -> GraphVariants:
    """Return the int8 graphs. `reduces_range` selects 7-bit weights, for processors on which 8 bits overflow."""
    arguments = (model, calibration_path, reduces_range, output_directory)
    result: GraphVariants = child_process.call_function("exporters.variants.quantization:quantize_model", *arguments)
    return result
