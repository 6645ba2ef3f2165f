"""The engines that run a model in the caller's own process, by default on one thread."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.zoo import Inputs
from tests.support import real_models

Call = Callable[[], object]

_ONE_THREAD = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
_FULL_PRECISION = {"INFERENCE_PRECISION_HINT": "f32"}  # or it computes in bfloat16 where it can


def is_tflite(source: bytes) -> bool:
    return source[4:8] == b"TFL3"


def engine_for(source: bytes) -> tuple[str, Callable[[Inputs], object]]:
    """Return the name of the format's engine, and a run with its default, fastest kernels."""
    if is_tflite(source):
        litert = real_models.LiteRT(source, reference=False)
        return "LiteRT", lambda inputs: litert.run(*inputs.values(), fresh=False)
    session = real_models.onnxruntime_session(real_models.with_constant_weights(source))
    return "onnxruntime", partial(session.run, None)


def openvino_run(
    source: bytes, inputs: Inputs, settings: Mapping[str, object] = _ONE_THREAD
) -> Call | None:
    """Return a run compiled for these shapes, or ``None`` if OpenVINO is absent or refuses."""
    try:
        import openvino
    except ImportError:
        return None
    with tempfile.NamedTemporaryFile(suffix=".tflite" if is_tflite(source) else ".onnx") as file:
        file.write(source if is_tflite(source) else real_models.with_constant_weights(source))
        file.flush()
        try:
            core = openvino.Core()
            model = core.read_model(file.name)
            if model.is_dynamic():
                model.reshape({name: list(array.shape) for name, array in inputs.items()})
            compiled = core.compile_model(model, "CPU", {**settings, **_FULL_PRECISION})
            request = compiled.create_infer_request()
            run = partial(request.infer, inputs, share_inputs=True)
            run()
        except Exception as error:  # its front ends' errors have no other base in common
            reason = " ".join(str(error).split())[-200:]
            print(f"OpenVINO cannot run this model: {reason}", file=sys.stderr)
            return None
    return run
