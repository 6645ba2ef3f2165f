"""The engines with all cores. Each configuration has a process of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import onnxruntime
from ai_edge_litert.interpreter import Interpreter

from benchmarks.spread.pacing import window
from benchmarks.support.rivals import Call, is_tflite, openvino_run
from benchmarks.zoo import Inputs
from tests.support.real_models import with_constant_weights
from trilane.cli.rival import wait_until_threads_rest

_CPUS = len(os.sched_getaffinity(0))


def _onnxruntime(threads: int, source: bytes, inputs: Inputs) -> Call | None:
    if is_tflite(source):
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(
        with_constant_weights(source), options, providers=["CPUExecutionProvider"]
    )
    return partial(session.run, None, inputs)


def _litert(source: bytes, inputs: Inputs) -> Call | None:
    if not is_tflite(source):
        return None
    interpreter = Interpreter(model_content=source, num_threads=_CPUS)
    interpreter.allocate_tensors()
    sources, results = interpreter.get_input_details(), interpreter.get_output_details()

    def run() -> object:
        for detail, array in zip(sources, inputs.values(), strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(detail["index"]) for detail in results]

    return run


ENGINES: dict[str, Callable[[bytes, Inputs], Call | None]] = {
    "onnxruntime, default threads": partial(_onnxruntime, 0),
    f"onnxruntime, {_CPUS} threads": partial(_onnxruntime, _CPUS),
    f"LiteRT, {_CPUS} threads": _litert,
    "OpenVINO, default threads": partial(openvino_run, settings={"PERFORMANCE_HINT": "LATENCY"}),
    f"OpenVINO, {_CPUS} unpinned threads": partial(
        openvino_run,
        settings={
            "INFERENCE_NUM_THREADS": _CPUS,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        },
    ),
}
"""By default an engine may leave out hyperthreads, and pins its threads. Either way can be best."""


def serve(engine: str, pipe: Connection) -> None:
    """Load a model, and say whether the engine can run it. Then time a window for each message."""
    while True:
        call = ENGINES[engine](*pipe.recv())
        wait_until_threads_rest()
        pipe.send(call is not None)
        while pipe.recv():
            times = window(call)
            wait_until_threads_rest()
            pipe.send(times)
