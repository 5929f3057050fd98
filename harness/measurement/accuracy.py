"""Top-1 accuracy, computed on the device with the runtime and files that are timed."""

from exporters.model import HashedFile
from harness.cases.case import EvaluationSet
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import JobFactory, ProbedJob

REQUEST_SECONDS = 2.0  # the work in one request, short enough for progress to be visible


def upload_images(factory: JobFactory, evaluation_set: EvaluationSet) -> str:
    """Return the path of the images on the device. Raises WorkerError if they cannot be stored there."""
    return factory.upload_file(evaluation_set.description, "images.npy", HashedFile.from_path(evaluation_set.images))


def measure_accuracy(lease: DeviceLease, job: ProbedJob, images_path: str) -> float:
    """Return the top-1 accuracy in percent on the job's evaluation set. Raises WorkerError if the worker fails."""
    assert job.case.evaluation_set
    labels = job.case.evaluation_set.labels
    call_count = max(1, int(REQUEST_SECONDS / job.probe.call_seconds))
    image_count, correct_count = call_count * job.case.model.batch, 0
    with lease.session.start_worker(job.runtime.location) as worker:
        worker.load_model(job.model_spec, 0, job.base_timeout_seconds)
        for start in range(0, len(labels), image_count):
            lease.update_status(f"accuracy of {job.case.model.name}, {start} of {len(labels)} images")
            correct_count += worker.count_correct(
                images_path,
                start,
                labels[start : start + image_count],
                job.case.evaluation_set.preprocessing,
                job.get_timeout(call_count),
            )
    return 100 * correct_count / len(labels)
