"""Runs a model under onnxruntime's profiler, and returns the kernels of each call."""

from __future__ import annotations

import json
import os
import tempfile

from . import tensors
from .backends import OnnxRuntimeBackend
from .messages import KernelEvent, ModelSpec, ProfiledCall

WARMUP_CALL_COUNT = 2
KERNEL_SUFFIX = "_kernel_time"


def profile_model(backend: OnnxRuntimeBackend, spec: ModelSpec, call_count: int) -> list[ProfiledCall]:
    feeds = tensors.create_feeds(spec.inputs)
    with tempfile.TemporaryDirectory() as directory:
        options = backend.create_options(spec)
        options.enable_profiling = True
        options.profile_file_prefix = os.path.join(directory, "profile")
        session = backend.open_session(spec, options)
        for _ in range(WARMUP_CALL_COUNT + call_count):
            session.run(None, feeds)
        with open(session.end_profiling(), encoding="utf-8", errors="replace") as file:
            events = json.load(file, strict=False)
    calls, kernels = [], []
    for event in events:  # an event is written when it ends, so a call follows its kernels
        if event["name"].endswith(KERNEL_SUFFIX):
            name = event["name"].removesuffix(KERNEL_SUFFIX)
            kernels.append(KernelEvent(name, event["args"]["op_name"], event["ts"], event["dur"]))
        elif event["name"] == "model_run":
            calls.append(ProfiledCall(event["ts"], event["dur"], kernels))
            kernels = []
    return calls[WARMUP_CALL_COUNT:]
