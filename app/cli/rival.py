"""onnxruntime in this process, as a program without Trilane would use it, for comparisons."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from functools import partial

from trilane.cli.render.text import note
from trilane.runtime.tensors import Array

_LOOK_S = 0.02
_MOST_LOOKS = 250
_RESTING_SHARE = 0.05


def onnxruntime_run(
    source: str | bytes, inputs: Mapping[str, Array], cores: int
) -> Callable[[], object] | None:
    """Return a run of the model on so many cores. If there can be none, say why instead.

    On a whole machine the engine does best with its default, under which it pins its threads.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        note("Install the extra 'onnxruntime' to see that engine's time beside Trilane's.")
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 0 if cores == os.cpu_count() else cores
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        run = partial(session.run, None, inputs)
        run()
    except Exception:  # Its errors have no other base in common.
        note("onnxruntime cannot run the urgent model, and is left out.")
        return None
    wait_until_threads_rest()
    return run


def wait_until_threads_rest() -> None:
    """Wait until this process uses no CPU. An engine's threads spin for a while after a run."""
    for _ in range(_MOST_LOOKS):
        before = time.process_time()
        time.sleep(_LOOK_S)
        if time.process_time() - before < _RESTING_SHARE * _LOOK_S:
            return
    note("The engine's threads keep spinning, and will disturb the next measurement.")
