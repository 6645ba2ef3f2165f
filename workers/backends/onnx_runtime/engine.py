"""onnxruntime itself: its import, its sessions, its arena and its errors."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from trilane.runtime.system import pages
from trilane.workers.backends.onnx_runtime.image import WEIGHTS
from trilane.workers.compute.limits import MAX_RUN_BYTES

CPU = "CPUExecutionProvider"
WARNING, FATAL = 2, 4
"""Two of the severities of the engine's log."""

_BLOCK_BYTES = 4 * 2**20
_PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ (.*?\) (const )?)?")
# This is the ONNX model y = x. A worker cannot build it, since it does not import onnx.
_IDENTITY = bytes.fromhex(
    "08083a370a100a017812017922084964656e746974791201745a0f0a0178120a0a08"
    "080112040a020801620f0a0179120a0a08080112040a02080142040a00100d"
)

held_blocks: list[Any] = []
"""The blocks of the arena that ``shrink_in_steps`` holds."""


def version() -> str:
    """Import onnxruntime, and return its version. This works with a release of any age."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return str(onnxruntime.__version__)


@cache
def module() -> Any:
    """Return onnxruntime, with one bounded arena for all the models of this process."""
    version()
    import onnxruntime as ort

    ort.set_default_logger_severity(FATAL)
    ort.create_and_register_allocator(_arena(ort), ort.OrtArenaCfg({"max_mem": MAX_RUN_BYTES}))
    return ort


def _arena(ort: Any) -> Any:
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    return ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)


def new_options(threads: int = 1) -> Any:
    options = module().SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = FATAL
    for key in (
        "use_env_allocators",
        "use_device_allocator_for_initializers",
        "force_spinning_stop",
    ):
        options.add_session_config_entry(f"session.{key}", "1")
    return options


def new_session(
    graph: bytes, options: Any, weights: memoryview | None = None, providers: Sequence[Any] = (CPU,)
) -> Any:
    """Load an ONNX model, whose external file ``WEIGHTS`` is ``weights``.

    Session settings in the model's metadata are never applied, since some of them name files.
    """
    os.environ.pop("ORT_LOAD_CONFIG_FROM_MODEL", None)
    if weights is not None:
        files = [WEIGHTS], [weights], [len(weights)]
        options.add_external_initializers_from_files_in_memory(*files)
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return module().InferenceSession(graph, options, list(providers), enable_fallback=0)


@cache
def shrinker() -> Callable[[], object]:
    """Return a function that frees the arena's unused memory, by running a tiny model.

    The arena shrinks only at the end of a run. It never gives up the first run's region, so the
    tiny model runs once here, before any other.
    """
    options = module().RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    shrink = partial(new_session(_IDENTITY, new_options()).run, None, {"x": [0.0]}, options)
    shrink()
    return shrink


def shrink_in_steps() -> Iterator[None]:
    """Free the arena's unused memory, a little for each item.

    The engine frees it all in one long call. So its free space is first taken from it, block by
    block, and the pages of each block are given back. That leaves the call little to do.
    """
    ort, meter = module(), pages.Meter()
    take = partial(ort.OrtValue.ortvalue_from_shape_and_type, [_BLOCK_BYTES], np.uint8)
    while True:
        mapped = meter.read().mapped
        try:
            held_blocks.append(take(memory_info=_arena(ort)))
        except Exception:  # The arena is full, or this version of the engine lends none of it.
            break
        if meter.read().mapped >= mapped + _BLOCK_BYTES:  # It has grown, so it had no more space.
            break
        pages.discard(held_blocks[-1].data_ptr(), _BLOCK_BYTES)
        yield
    while held_blocks:
        held_blocks.pop()
        yield
    shrinker()()


def cause(error: Exception | str) -> str:
    """Return the engine's message on one line, without its status code and source location."""
    return " ".join(_PREAMBLE.sub("", str(error)).split())
