"""`bench profile`. Profiling slows a model down, so the unprofiled time is measured separately."""

import statistics

from devices.agent.messages import ProfiledCall
from devices.inventory import Device
from exporters.counting.graph_costs import count_layers
from harness.cases.case import Case
from harness.context import Context
from harness.measurement import health
from harness.measurement.device_pool import DeviceLease, run_on_device
from harness.measurement.jobs import JobFactory
from harness.measurement.reference import compute_reference_outputs
from harness.measurement.scheduler import Scheduler
from harness.profiling.attribution import LayerAttribution
from reports.views.layer_profile import Profile, Span

DEFAULT_PROFILE_SECONDS = 1.0
MIN_CALL_COUNT, MAX_CALL_COUNT = 3, 30
MAX_KERNEL_EVENTS = 20_000  # over all calls; onnxruntime writes about 1 KB per event


def profile_case(case: Case, device: Device, context: Context) -> Profile:
    model = case.model
    layer_costs = count_layers(model)
    attribution = LayerAttribution(layer_costs)
    references = compute_reference_outputs([model], context)
    max_call_count = min(MAX_CALL_COUNT, MAX_KERNEL_EVENTS // (len(layer_costs) + 1))

    def profile_on_device(lease: DeviceLease) -> Profile:
        session, unprobed_job = lease.session, JobFactory(lease).create_job(case)
        lease.begin_timing()
        job, _ = references.verify_job(lease, unprobed_job)
        generation = Scheduler(lease).run_generation({model.name: job})
        if generation.failures:
            raise generation.failures[model.name]
        slices = generation.processes[model.name].valid_slices
        call_seconds = statistics.median(sample for time_slice in slices for sample in time_slice.samples)
        profile_seconds = context.max_seconds or DEFAULT_PROFILE_SECONDS
        call_count = max(MIN_CALL_COUNT, min(max_call_count, int(profile_seconds / job.probe.call_seconds)))
        lease.update_status(f"profiling {model.name}")
        with session.start_worker(job.runtime.location) as worker:
            calls = worker.profile_model(job.model_spec, call_count, job.get_timeout(call_count + 2))
        health_warnings = health.get_health_warnings(health.aggregate_health(slices), session.machine, job.threads)
        return Profile(
            model=model.name,
            device=device.name,
            emulated=session.machine.emulated,
            runtime_version=job.runtime.version,
            batch=model.batch,
            threads=job.threads,
            calls=call_count,
            unprofiled_ms_per_image=call_seconds * 1000 / model.batch,
            layers=attribution.summarize_layers(calls, model.batch),
            warnings=[*job.warnings, *health_warnings],
            spans=[span for call in calls for span in _create_spans(call, attribution)],
        )

    return run_on_device(device, context, profile_on_device)


def _create_spans(call: ProfiledCall, attribution: LayerAttribution) -> list[Span]:
    kernel_spans = (
        Span(
            name=(attribution.find_layer(kernel) or kernel).name,
            operator=kernel.operator,
            start=kernel.start,
            length=kernel.length,
        )
        for kernel in call.kernels
    )
    return [Span(name="call", operator="call", start=call.start, length=call.length), *kernel_spans]
