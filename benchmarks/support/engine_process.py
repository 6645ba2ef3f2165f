"""Holds models in their engines, as a program without Trilane would, until its input closes.

Each argument is a model's file, beside which an .npz file has its inputs. The process is there to
have its memory measured, so it imports nothing but numpy and the engines.
"""

from __future__ import annotations

import os
import sys

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

RUNS = 3  # onnxruntime plans its memory from the first run, so one run is not its steady state


def load_and_run(path: str) -> object:
    inputs = dict(np.load(f"{os.path.splitext(path)[0]}.npz"))
    if path.endswith(".tflite"):
        interpreter = Interpreter(model_path=path, num_threads=1)
        interpreter.allocate_tensors()
        for detail, array in zip(interpreter.get_input_details(), inputs.values(), strict=True):
            interpreter.set_tensor(detail["index"], array)
        for _ in range(RUNS):
            interpreter.invoke()
        return interpreter
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for _ in range(RUNS):
        session.run(None, inputs)
    return session


if __name__ == "__main__":
    held = [load_and_run(path) for path in sys.argv[1:]]
    print("ready", flush=True)
    sys.stdin.read()
