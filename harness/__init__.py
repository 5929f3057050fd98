"""The controller: selects cases, schedules measurements on devices, and evaluates the results."""

import os

# onnxruntime reads this at import, so it is set before any submodule is imported. Child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
