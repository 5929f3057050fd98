"""Coordinate descent over the search space. Each step times its candidates side by side and drops slow ones early."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from devices.agent.messages import PackedTensor
from devices.errors import WorkerError
from harness.measurement import output_check, stats
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import JobFactory, MemoryProbeResult, ProbedJob
from harness.measurement.scheduler import Generation, Scheduler, group_jobs
from harness.tuning.space import SearchSpace, TuningCandidate
from reports.results.estimates.paired import to_series

# For each stage: its round count, and the largest ratio to the fastest candidate's time that continues.
ELIMINATION_STAGES = ((2, 1.3), (3, 1.08), (6, math.inf))
MIN_SPEEDUP = 1.01  # to replace the best candidate; a smaller one is within the variation between processes
MEMORY_TIE_RATIO, MEMORY_TIE_MB = 1.05, 0.5  # sizes this close count as equal, and speed decides
TOP_GRAPH_COUNT = 3


@dataclass(frozen=True)
class TuningObjective:
    minimizes_memory: bool = False  # otherwise it minimizes time
    max_mb: float | None = None

    @property
    def constrains_memory(self) -> bool:
        return self.minimizes_memory or self.max_mb is not None

    def compute_memory_bound(self, smallest_mb: float) -> float:
        """Return the most memory that a candidate may use, given that the smallest uses `smallest_mb`.

        If none is within `max_mb`, the smallest ones qualify, so that the search moves towards the limit.
        """
        if not self.constrains_memory:
            return math.inf
        tie_mb = max(smallest_mb * MEMORY_TIE_RATIO, smallest_mb + MEMORY_TIE_MB)
        if self.max_mb is None or smallest_mb > self.max_mb:
            return tie_mb
        return min(tie_mb, self.max_mb) if self.minimizes_memory else self.max_mb


@dataclass(frozen=True)
class SearchOutcome:
    ranking: list[TuningCandidate]  # the best, and then the fallbacks in case it fails its confirmation
    tried_count: int
    rejected: dict[TuningCandidate, str]  # with the reason


class CandidateSearch:
    def __init__(
        self,
        lease: DeviceLease,
        scheduler: Scheduler,
        factory: JobFactory,
        space: SearchSpace,
        plain_job: ProbedJob,
        objective: TuningObjective,
        expected_outputs: Sequence[PackedTensor] | None,
    ) -> None:
        """A candidate whose outputs differ from `expected_outputs` is rejected. None disables that check."""
        self._lease = lease
        self._scheduler = scheduler
        self._factory = factory
        self._space = space
        self._plain_job = plain_job
        self._objective = objective
        self._expected_outputs = expected_outputs
        self._evaluated: set[TuningCandidate] = set()
        self._rejected: dict[TuningCandidate, str] = {}

    def run_search(self, limit_seconds: float) -> SearchOutcome:
        """Steps after the first are skipped once `limit_seconds` have passed."""
        space, deadline = self._space, self._scheduler.get_elapsed_seconds() + limit_seconds
        ranking = self._rank_candidates("graphs", space.propose_initial(self._objective.constrains_memory), None)
        if not ranking:
            return SearchOutcome([], len(self._evaluated), self._rejected)
        best = ranking[0]
        steps: dict[str, Callable[[TuningCandidate], list[TuningCandidate]]] = {
            "tiles and threads": space.propose_partitions,
            "graphs at the best settings": lambda best: space.propose_graphs(best, ranking[:TOP_GRAPH_COUNT]),
            "session options": space.propose_session_options,
        }
        for step_name, propose in steps.items():
            candidates = [item for item in dict.fromkeys(propose(best)) if item != best and item not in self._rejected]
            if candidates and self._scheduler.get_elapsed_seconds() < deadline:
                best = next(iter(self._rank_candidates(step_name, candidates, best)), best)
        accepted = [candidate for candidate in dict.fromkeys([best, *ranking]) if candidate not in self._rejected]
        return SearchOutcome(accepted, len(self._evaluated), self._rejected)

    def _rank_candidates(
        self, step_name: str, candidates: Sequence[TuningCandidate], best: TuningCandidate | None
    ) -> list[TuningCandidate]:
        """Return the candidates, fastest first. If they need several groups, each group includes the best so far."""
        jobs = self._create_jobs(candidates)
        ranking: list[TuningCandidate] = []
        for group in group_jobs(jobs, self._lease.session.get_available_mb(), self._plain_job):
            self._lease.update_status(f"tuning {step_name}; {len(self._evaluated)} candidates tried")
            group_ranking = self._rank_group(self._create_jobs([best, *group] if best else group), best)
            best = group_ranking[0] if group_ranking else best
            ranking = list(dict.fromkeys([*group_ranking, *ranking]))
        return ranking

    def _create_jobs(self, candidates: Sequence[TuningCandidate]) -> dict[TuningCandidate, ProbedJob]:
        jobs = {}
        for candidate in candidates:
            case = dataclasses.replace(self._plain_job.case, tuning=self._space.create_tuned_model(candidate))
            try:
                # The plain model's probe serves for planning until the candidate's own worker has loaded.
                jobs[candidate] = self._factory.create_job(case).add_probe(self._plain_job.probe)
            except WorkerError as error:  # for example, its graph does not fit on the device's disk
                self._rejected[candidate] = str(error)
        return jobs

    def _rank_group(
        self, jobs: Mapping[TuningCandidate, ProbedJob], best: TuningCandidate | None
    ) -> list[TuningCandidate]:
        self._evaluated.update(jobs)
        eliminated: list[TuningCandidate] = []
        with self._scheduler.start_generation(jobs, may_fork=not self._objective.constrains_memory) as generation:
            remaining = self._select_eligible(generation)
            for stage_index, (round_count, max_ratio) in enumerate(ELIMINATION_STAGES):
                for _ in range(round_count if len(remaining) > 1 else int(stage_index == 0)):
                    self._scheduler.run_round(generation, remaining)
                seconds = _estimate_seconds(generation, remaining, best)
                ranking = sorted(seconds, key=seconds.__getitem__)
                remaining = [item for item in ranking if seconds[item] <= seconds[ranking[0]] * max_ratio]
                eliminated = ranking[len(remaining) :] + eliminated
        self._rejected |= {candidate: str(error) for candidate, error in generation.failures.items()}
        return remaining + eliminated

    def _select_eligible(self, generation: Generation[TuningCandidate]) -> list[TuningCandidate]:
        """Return the candidates that have correct outputs and satisfy the memory objective."""
        for candidate, worker in list(generation.workers.items()):
            try:
                # A new worker's third call gives both its outputs and its peak memory.
                result = worker.client.compute_outputs(worker.job.get_timeout(1))
                if self._expected_outputs is not None:
                    noise_floors = worker.job.case.model.noise_floors
                    output_check.check_tuned_outputs(result.outputs, self._expected_outputs, noise_floors)
            except WorkerError as error:
                generation.record_failure(candidate, error)
            else:
                job = worker.job.add_probe(MemoryProbeResult.from_replies(worker.load_result, result))
                generation.workers[candidate] = dataclasses.replace(worker, job=job)
        memory_mb = {candidate: worker.job.probe.memory_mb for candidate, worker in generation.workers.items()}
        bound_mb = self._objective.compute_memory_bound(min(memory_mb.values(), default=0.0))
        return [candidate for candidate, size_mb in memory_mb.items() if size_mb <= bound_mb]


def _estimate_seconds(
    generation: Generation[TuningCandidate], candidates: Sequence[TuningCandidate], best: TuningCandidate | None
) -> dict[TuningCandidate, float]:
    """Return the call time of each candidate that has not failed. That of `best` is divided by MIN_SPEEDUP."""
    series = {key: to_series([process]) for key, process in generation.processes.items() if key in candidates}
    summaries = stats.summarize_series(list(series.values())) if series else []
    return {
        candidate: summary.seconds.value / (MIN_SPEEDUP if candidate == best else 1)
        for candidate, summary in zip(series, summaries, strict=True)
    }
