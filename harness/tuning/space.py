"""The search space of `bench tune`. A candidate is a graph variant with runner settings."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from exporters.model import HashedFile, Model
from exporters.variants.candidates import GraphVariant, GraphVariants, get_input_axes
from harness.cases.case import TunedModel, get_graph_files

INITIAL_TILE_SIZE = 8  # fits the caches of most processors, and amortizes the Python overhead per call
INITIAL_PACKS_PER_TILE = 2  # for a graph that packs several images into one
TILE_SIZES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class TuningCandidate:
    graph: GraphVariant | None  # None: the original graph
    threads: int
    streams: int = 1
    tile: int = 0  # images per call of the session; 0 passes the whole batch
    has_fixed_shape: bool = False
    spinning: bool = True
    arena: bool = True
    memory_pattern: bool = True

    def describe_changes(self) -> list[str]:
        threads = f"{self.threads} thread(s)"
        is_active_by_text = {
            f"tiles of {self.tile}": self.tile,
            f"{self.streams} streams of {threads}" if self.streams > 1 else threads: True,
            "fixed batch shape": self.has_fixed_shape,
            "no spinning": not self.spinning,
            "no arena": not self.arena,
            "no memory pattern": not self.memory_pattern,
        }
        graph_changes = self.graph.changes if self.graph else ()
        return [*graph_changes, *(text for text, is_active in is_active_by_text.items() if is_active)]

    def to_settings(self) -> dict[str, object]:
        """Return the candidate's part of settings.json. These keys are a stored format."""
        return {
            "threads": self.threads,
            "streams": self.streams,
            "tile": self.tile,
            "fixed": self.has_fixed_shape,
            "spinning": self.spinning,
            "arena": self.arena,
            "memory_pattern": self.memory_pattern,
            "multiple": self.graph.multiple if self.graph else 1,
        }


class SearchSpace:
    """Proposes candidates. Each `propose_` method varies one group of settings."""

    def __init__(self, model: Model, variants: GraphVariants, core_count: int, is_int8: bool) -> None:
        self._model = model
        self._output_axes = variants.output_axes
        self._core_count = core_count
        self._is_int8 = is_int8
        self._graphs: list[GraphVariant | None] = [*variants.graphs, *([] if is_int8 else [None])]
        self.can_split_batch = self._output_axes is not None and model.resizable and model.batch > 1
        self.accepts_any_batch = model.resizable or self._output_axes is not None
        self.plain_candidate = TuningCandidate(None, core_count)

    def propose_initial(self, prefers_low_memory: bool) -> list[TuningCandidate]:
        """Return each graph with the settings that are most often the fastest."""
        if not self.can_split_batch:
            return [TuningCandidate(graph, self._core_count) for graph in self._graphs]
        stream_count = min(self._core_count, self._model.batch)
        max_tile = 1 if prefers_low_memory else self._model.batch // stream_count
        return [
            _set_tile(
                TuningCandidate(graph, 1, stream_count),
                min(max_tile, max(INITIAL_TILE_SIZE, INITIAL_PACKS_PER_TILE * graph.multiple if graph else 0)),
            )
            for graph in self._graphs
        ]

    def propose_partitions(self, best: TuningCandidate) -> list[TuningCandidate]:
        """Return other ways to divide the batch among the cores."""
        untiled = dataclasses.replace(best, streams=1, tile=0)
        thread_counts = sorted({1, max(1, self._core_count // 2), self._core_count})
        if not self.can_split_batch:
            return [dataclasses.replace(untiled, threads=count) for count in thread_counts]
        images_per_stream = math.ceil(self._model.batch / best.streams)
        candidates = [_set_tile(best, tile) for tile in (*TILE_SIZES, images_per_stream) if tile <= images_per_stream]
        for count in thread_counts:
            candidate = dataclasses.replace(best, threads=count, streams=self._core_count // count)
            candidates.append(_set_tile(candidate, best.tile or INITIAL_TILE_SIZE))
        return [*candidates, dataclasses.replace(untiled, threads=self._core_count)]

    def propose_graphs(self, best: TuningCandidate, top_candidates: Sequence[TuningCandidate]) -> list[TuningCandidate]:
        """Return the graphs of `top_candidates` with the settings of `best`, and with half and twice its tile size."""
        tiles = [tile for tile in (best.tile, best.tile * 2, best.tile // 2) if tile] or [0]
        return [
            _set_tile(dataclasses.replace(best, graph=candidate.graph), tile)
            for candidate in top_candidates
            for tile in tiles
            if tile <= self._model.batch
        ]

    def propose_session_options(self, best: TuningCandidate) -> list[TuningCandidate]:
        candidates = [
            dataclasses.replace(best, arena=False),
            dataclasses.replace(best, memory_pattern=False),
            dataclasses.replace(best, arena=False, memory_pattern=False),
        ]
        if best.threads > 1:
            candidates.append(dataclasses.replace(best, spinning=False))
        if self._output_axes is not None and self._model.resizable:
            candidates.append(
                _set_tile(dataclasses.replace(best, has_fixed_shape=True), best.tile or self._model.batch)
            )
        return candidates

    def create_tuned_model(self, candidate: TuningCandidate) -> TunedModel:
        model, settings = self._model, candidate.to_settings()
        if self._output_axes is not None:
            settings |= {"input_axes": get_input_axes(model), "output_axes": self._output_axes}
            if not model.resizable:  # the graph takes one image, so the runner must loop over a larger batch
                settings["tile"] = 1
        if candidate.graph is None:
            return TunedModel(get_graph_files(model).files, model.entry, settings)
        files = {"model.onnx": HashedFile.from_path(candidate.graph.path)}
        return TunedModel(files, "model.onnx", settings, variant="int8" if self._is_int8 else "tuned")


def _set_tile(candidate: TuningCandidate, tile: int) -> TuningCandidate:
    """Return `candidate` with `tile` rounded up to a multiple that its graph accepts."""
    multiple = candidate.graph.multiple if candidate.graph else 1
    return dataclasses.replace(candidate, tile=math.ceil(tile / multiple) * multiple)
