"""The notice that the default batch size makes a user's model slow."""

from exporters.inputs.sizing import DEFAULT_BATCH
from exporters.model import Model, ModelRequest

ASSUMED_GMACS = 50.0  # per second; the device's own throughput is not known before the run
MIN_CALL_SECONDS = 0.5


def describe_slow_default_batch(request: ModelRequest, model: Model) -> str | None:
    """Return the estimated cost of one call, if `model` has the default batch size and that is slow."""
    gmacs = (model.counts.macs or 0) * model.batch / 1e9
    is_default = request.batch is None and model.batch == DEFAULT_BATCH and model.resizable
    if not is_default or model.metadata.family or gmacs / ASSUMED_GMACS < MIN_CALL_SECONDS:
        return None
    return (
        f"{model.name} takes {gmacs:,.0f} GMACs per call at the default batch of {model.batch}, an estimated "
        f"{gmacs / ASSUMED_GMACS:,.1f} s at {ASSUMED_GMACS:g} GMAC/s, and a run makes many calls; "
        "add --batch 1 for a quicker run"
    )
