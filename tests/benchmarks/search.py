"""Times warm queries by index size. Usage: python -m tests.benchmarks.search TRAINED_DIRECTORY CIFAR_10"""

import json
import sys
import tempfile
from pathlib import Path

from exporters import datasets
from tests.benchmarks.common import print_row, time_bench


def main(directory, model_path, data_path):
    test_images = list(datasets.walk_images(data_path, "test"))
    for copy_count, step in ((1, 100), (1, 1), (10, 1)):  # 100, 10,000 and 100,000 images
        image_directory = directory / f"images-{copy_count}-{step}"
        for copy_index in range(copy_count):
            for image_index, (name, label, content) in enumerate(test_images[::step]):
                (image_directory / label).mkdir(parents=True, exist_ok=True)
                query_path = image_directory / label / f"{copy_index}-{image_index}{Path(name).suffix}"
                query_path.write_bytes(content)
        index_seconds, _ = time_bench("index", model_path, "--data", image_directory, "--force", cwd=directory)
        search_seconds, result = time_bench("search", query_path, "--format", "json", cwd=directory)
        search_result = json.loads(result.stdout)
        costs, top_hit = search_result["costs"], search_result["hits"][0]
        assert top_hit["similarity"] > 1 - 1e-6 and (copy_count > 1 or top_hit["name"].endswith(query_path.name))
        print_row(
            f"{costs['indexed']:,}",
            f"{index_seconds:.1f} s",
            f"{costs['index_kb']:,.0f} KB",
            f"{costs['query_ms']:.2f} ms",
            f"{search_seconds:.1f} s",
        )
        if (copy_count, step) == (1, 1):
            for narrow_options in ([], ["--narrow"]):
                score = json.loads(
                    time_bench("search", image_directory, *narrow_options, "--format", "json", cwd=directory)[1].stdout
                )
                print_row("precision at 5", *narrow_options, f"{score['precision']:.1f}%")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory), *(Path(argument).absolute() for argument in sys.argv[1:]))
