"""`bench tune`: creates graph variants, searches for the best candidate, confirms it, and writes its directory."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from devices.agent.messages import MachineInfo, PackedTensor
from devices.errors import WorkerError
from devices.inventory import Device
from exporters import cache
from harness.cases import tuned_directory
from harness.cases.case import Case
from harness.cases.output_directory import OutputDirectory
from harness.context import Context
from harness.measurement import health
from harness.measurement.device_pool import DeviceLease, run_on_device
from harness.measurement.jobs import Job, JobFactory, ProbedJob
from harness.measurement.reference import ReferenceOutputs, compute_reference_outputs
from harness.measurement.scheduler import Scheduler
from harness.tuning import calibration, variants
from harness.tuning.confirmation import Confirmation, Confirmer
from harness.tuning.search import CandidateSearch, SearchOutcome, TuningObjective
from harness.tuning.space import SearchSpace, TuningCandidate
from reports.results.tuning import TuningFigures, TuningResult

# The default time limit of the search allows SEARCH_GENERATION_COUNT generations of the plain model, at least.
MIN_SEARCH_SECONDS = 35.0
SEARCH_GENERATION_COUNT = 60
MAX_MEMORY_RATIO = 0.95  # tuned / plain; with a smaller saving, the plain model is kept


@dataclass(frozen=True)
class TuningRequest:
    case: Case
    objective: TuningObjective
    output_directory: OutputDirectory
    int8_data: Path | None = None


def tune_model(request: TuningRequest, device: Device, context: Context) -> TuningResult:
    model = request.case.model
    with cache.create_temp_directory() as temp_directory, request.output_directory.stage_files() as staging_directory:
        data = request.int8_data
        samples = calibration.draw_samples(data, model, temp_directory, context.progress) if data else None
        references = compute_reference_outputs([model], context)

        def tune_on_device(lease: DeviceLease) -> TuningResult:
            return _find_best_tuning(lease, request, references, samples, temp_directory, staging_directory)

        result = run_on_device(device, context, tune_on_device)
        _check_memory_limit(result, request.objective)
        tuned_directory.write_manifest(staging_directory, model, result)
        return result


def _find_best_tuning(
    lease: DeviceLease,
    request: TuningRequest,
    references: ReferenceOutputs,
    samples: calibration.CalibrationSamples | None,
    temp_directory: Path,
    staging_directory: Path,
) -> TuningResult:
    """Write the runnable files of the best candidate, or of the plain model, to `staging_directory`."""
    model, machine, factory = request.case.model, lease.session.machine, JobFactory(lease)
    job = factory.create_job(request.case)
    lease.update_status("quantizing" if samples else "rewriting the graph")
    if samples:
        graph_variants = variants.quantize_model(
            model, samples.calibration_path, machine.int8_overflows, temp_directory
        )
    else:
        graph_variants = variants.create_variants(model, machine.channel_block, temp_directory)
    space = SearchSpace(model, graph_variants, job.threads, is_int8=bool(samples))

    lease.begin_timing()
    scheduler = Scheduler(lease)
    plain_job, plain_outputs = _probe_plain_model(lease, factory, references, space, job)
    generation_seconds = scheduler.estimate_generation_seconds([plain_job])
    limit_seconds = lease.context.max_seconds or max(MIN_SEARCH_SECONDS, SEARCH_GENERATION_COUNT * generation_seconds)
    lease.announce_duration("tuning", limit_seconds)
    scheduler.set_retry_budget(limit_seconds / 2)
    expected_outputs = None if samples else plain_outputs
    search = CandidateSearch(lease, scheduler, factory, space, plain_job, request.objective, expected_outputs)
    outcome = search.run_search(limit_seconds)

    confirmer = Confirmer(lease, scheduler, factory, plain_job, plain_outputs, space.can_split_batch, samples)
    candidate, confirmation, notes = _confirm_best_candidate(confirmer, space, outcome, staging_directory)
    result = _create_result(lease, candidate, confirmation, outcome.tried_count)
    is_forced = bool(samples or plain_job.case.tuning)  # the plain model is not int8, or does not fit
    if candidate is None or not (is_forced or _is_improvement(result, request.objective)):
        tuned_directory.write_deployment_files(staging_directory, space.create_tuned_model(space.plain_candidate))
        result = _revert_to_plain(result)
    if failures := graph_variants.failures:
        notes.insert(0, f"{len(failures)} rewrite(s) failed and were skipped: {failures[0]}")
    return result.model_copy(update={"notes": [*notes, *_list_notes(confirmation, space, machine)]})


def _probe_plain_model(
    lease: DeviceLease, factory: JobFactory, references: ReferenceOutputs, space: SearchSpace, job: Job
) -> tuple[ProbedJob, Sequence[PackedTensor]]:
    """If the plain model does not fit in memory, it is run with tiles of one image."""
    try:
        return references.verify_job(lease, job)
    except WorkerError as error:
        if not (error.is_out_of_memory and space.can_split_batch):
            raise
    tiled_model = space.create_tuned_model(dataclasses.replace(space.plain_candidate, tile=1))
    return references.verify_job(lease, factory.create_job(dataclasses.replace(job.case, tuning=tiled_model)))


def _confirm_best_candidate(
    confirmer: Confirmer, space: SearchSpace, outcome: SearchOutcome, staging_directory: Path
) -> tuple[TuningCandidate | None, Confirmation, list[str]]:
    """Return the first candidate that passes, and a note for each that failed. None stands for the plain model."""
    notes: list[str] = []
    reasons = list(outcome.rejected.values())
    for candidate in outcome.ranking:
        tuning = space.create_tuned_model(candidate)
        try:
            return (
                candidate,
                confirmer.confirm_tuning(tuned_directory.write_deployment_files(staging_directory, tuning)),
                notes,
            )
        except WorkerError as error:
            reasons.append(str(error))
            notes.append(f"Skipped a candidate ({', '.join(candidate.describe_changes())}): {error}.")
            for name in tuning.files.keys() - {tuning.entry}:  # the next candidate may have no external weights
                (staging_directory / name).unlink(missing_ok=True)
    if confirmer.int8_samples:
        raise WorkerError(f"the int8 model does not run: {reasons[0]}")
    plain_model = tuned_directory.write_deployment_files(
        staging_directory, space.create_tuned_model(space.plain_candidate)
    )
    return None, confirmer.confirm_tuning(plain_model), notes


def _create_result(
    lease: DeviceLease, candidate: TuningCandidate | None, confirmation: Confirmation, tried_count: int
) -> TuningResult:
    plain_job, tuning = confirmation.plain.job, confirmation.tuned.job.case.tuning
    plain_figures, tuned_figures = (
        TuningFigures(ms_per_image=timing.ms_per_image.value, memory_mb=timing.job.probe.memory_mb)
        for timing in (confirmation.plain, confirmation.tuned)
    )
    assert tuning
    return TuningResult(
        model=plain_job.case.model.name,
        variant=tuning.variant,
        device=lease.session.device.name,
        machine_id=lease.session.machine.id,
        emulated=lease.session.machine.emulated,
        runtime_version=plain_job.runtime.version,
        batch=plain_job.case.model.batch,
        threads=plain_job.threads,
        changes=candidate.describe_changes() if candidate else [],
        plain=plain_figures,
        tuned=tuned_figures,
        speedup=confirmation.speedup.value,
        speedup_low=confirmation.speedup.low,
        speedup_high=confirmation.speedup.high,
        output_error=confirmation.deviation.output_error,
        top1_agreement=confirmation.deviation.top1_agreement,
        tried=tried_count,
    )


def _is_improvement(result: TuningResult, objective: TuningObjective) -> bool:
    max_mb = objective.max_mb or math.inf
    if result.plain.memory_mb > max_mb:
        return True
    if objective.minimizes_memory:
        return result.tuned.memory_mb < MAX_MEMORY_RATIO * result.plain.memory_mb
    return (result.speedup_low or 0) > 1 and result.tuned.memory_mb <= max_mb


def _revert_to_plain(result: TuningResult) -> TuningResult:
    no_speedup = dict.fromkeys(("speedup", "speedup_low", "speedup_high"))
    return result.model_copy(
        update={"kept_plain": True, "tuned": result.plain, "changes": [], "output_error": 0.0, **no_speedup}
    )


def _list_notes(confirmation: Confirmation, space: SearchSpace, machine: MachineInfo) -> list[str]:
    plain_job = confirmation.plain.job
    notes = health.get_health_warnings(confirmation.health, machine, plain_job.threads)
    if plain_job.case.tuning:
        notes.append("The plain model does not fit this device, so `plain` here takes one image at a time.")
    if confirmation.deviation.output_error is None:
        notes.append("An output's shape differs from the plain model's, so the int8 error is unknown.")
    if not space.accepts_any_batch:
        notes.append(f"The graph fixes its batch, so the directory takes only batches of {plain_job.case.model.batch}.")
    return notes


def _check_memory_limit(result: TuningResult, objective: TuningObjective) -> None:
    if objective.max_mb is not None and result.tuned.memory_mb > objective.max_mb:
        raise WorkerError(
            f"no candidate fits in {objective.max_mb:g} MB: the smallest used {result.tuned.memory_mb:.1f} MB; "
            "raise --max-memory or lower --batch"
        )
