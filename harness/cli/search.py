"""`bench index` and `bench search`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options, output
from harness.errors import UsageError

DEFAULT_INDEX = Path("index.db")
MAX_HIT_COUNT = 100
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2")


def index_images(
    model: options.SingleModel,
    data_path: Annotated[
        Path, typer.Option("--data", metavar="PATH", help="Images: a directory or an archive, with or without classes.")
    ],
    output_path: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The SQLite file to write.")
    ] = DEFAULT_INDEX,
    split: Annotated[
        str | None,
        typer.Option("--split", metavar="train|validation|test", help="Index only this split of a data set."),
    ] = None,
    shapes: options.Shape = None,
    weights_path: options.Weights = None,
    force: options.Force = False,
) -> None:
    """Store each image's predicted class, feature vector and thumbnail, for `bench search`."""
    from devices.runtimes.catalog import RuntimeSpec
    from exporters import datasets
    from exporters.sources import is_zoo_name
    from harness.cli.console import print_message
    from harness.image_search import classifier, indexing

    output.check_suffix(output_path, ("db",))
    request = options.load_request(model, None, shapes, None, weights_path)
    output.check_output_path(output_path, force, output.iterate_input_paths(request, data_path))
    with options.open_context() as context:
        plain_model = classifier.build_classifier(request, context, None, RuntimeSpec()).model
        if plain_model.metadata.trained is False:
            print_message(
                f"{plain_model.name} is untrained, so hits reflect visual similarity, not classes; see `bench train`"
            )
        # The model path is relative to the index, so that both can be moved together.
        source = model if is_zoo_name(model) else f"./{Path(os.path.relpath(model, output_path.parent)).as_posix()}"
        image_count = indexing.build_index(
            plain_model, source, datasets.walk_images(data_path, split), output_path, context.progress
        )
    print(f"indexed {image_count:,} images in {output_path} ({output_path.stat().st_size / 1000:,.0f} KB)")


def search_images(
    query_path: Annotated[
        Path, typer.Argument(metavar="IMAGE", help="A query image, or class directories for measuring precision.")
    ],
    index_path: Annotated[
        Path, typer.Option("--index", metavar="FILE", help="Index from `bench index`.")
    ] = DEFAULT_INDEX,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="[default: the model that built the index]")
    ] = None,
    device_name: options.SingleDevice = None,
    same_class_only: Annotated[
        bool, typer.Option("--narrow", help="Search only images of the predicted class.")
    ] = False,
    hit_count: Annotated[
        int, typer.Option("--top", min=1, max=MAX_HIT_COUNT, metavar="N", help="Number of images to return.")
    ] = 5,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="IMAGE", help="Render the hits to a .png, .svg or .pdf file.")
    ] = None,
    size_text: options.Size = None,
    output_format: options.TableOrJson = options.TableFormat.TABLE,
    threads: options.Threads = None,
    runtime: options.Runtime = None,
    inventory_path: options.InventoryFile = None,
    shapes: options.Shape = None,
    weights_path: options.Weights = None,
    force: options.Force = False,
    lock_timeout_seconds: options.LockTimeout = options.DEFAULT_LOCK_TIMEOUT_SECONDS,
) -> None:
    """Find the most similar indexed images. The whole query runs on the device."""
    from devices.runtimes.catalog import ModelFormat
    from harness.cli.console import print_table
    from harness.image_search import classifier, query
    from reports.views import image_search

    device = options.select_single_device(device_name, inventory_path)
    thread_count, runtime_spec = options.parse_count(threads, "--threads"), options.parse_single_runtime(runtime)
    is_query_set = query_path.is_dir() or query_path.suffix.lower() in ARCHIVE_SUFFIXES
    if not query_path.exists():
        raise UsageError(f"{query_path} does not exist; specify an image, or a directory of queries")
    if runtime_spec.description.model_format is not ModelFormat.ONNX:
        raise UsageError(f"image search needs an ONNX file, which {runtime_spec.name} cannot run; omit --runtime")
    if is_query_set and output_path:
        raise UsageError("--out renders the hits of one image, so it cannot be used with a directory of queries")
    size = options.parse_chart_size(size_text, output_path)
    output.check_chart_path(output_path, force, [query_path, index_path, weights_path])
    source = classifier.read_model_source(index_path)
    source = model or (os.path.join(index_path.parent, source) if source.startswith("./") else source)
    with options.open_context(lock_timeout_seconds=lock_timeout_seconds) as context:
        request = query.SearchRequest(
            classifier.build_classifier(
                options.load_request(source, None, shapes, None, weights_path), context, thread_count, runtime_spec
            ),
            index_path,
            hit_count,
            same_class_only,
        )
        classifier.read_model_source(index_path, request.case.model.sha256)
        result: image_search.SearchResult | image_search.PrecisionResult
        if is_query_set:
            result = query.measure_precision(request, query_path, device, context)
        else:
            result, query_thumbnail = query.search_image(request, query_path, device, context)
    if output_format is options.TableFormat.JSON:
        output.write_stdout(result.model_dump_json(indent=2, exclude={"hits": {"__all__": {"picture"}}}) + "\n")
    else:
        print_table(
            image_search.build_result_table(result)
            if isinstance(result, image_search.SearchResult)
            else image_search.build_precision_table(result)
        )
    if output_path and isinstance(result, image_search.SearchResult):
        from reports.charts.gallery import build_gallery_panel

        output.write_chart([build_gallery_panel(result, query_thumbnail)], output_path, size)
