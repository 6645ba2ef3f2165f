"""The daemon's memory with five models warm in every lane, against one process with their engines.

PSS divides a shared page among the processes that map it. So the two sides are never alive at the
same time, and this process does not import the engines.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import trilane
from benchmarks.support.harness import SPAWN, options, print_report, yes_or_no
from benchmarks.support.residency import MB, pss_mb, run_everywhere
from tests.support.daemon import Daemon
from trilane.cli.inputs import random_inputs
from trilane.runtime.tensors import Array

MODELS = "resnet18", "minilm_128", "ultraface", "mobilenet_v2_224_uint8", "deeplabv3"
TARGET = 1.25

Files = Mapping[Path, dict[str, Array] | None]


def write_files(folder: Path) -> Files:
    """Return each model's file, and its inputs. This imports the engines, so it is run apart."""
    from benchmarks.support.rivals import is_tflite
    from benchmarks.zoo import catalogue
    from tests.support.real_models import SHARED_DATA, with_constant_weights

    cases, files = catalogue(",".join(MODELS)), {}
    if len(cases) < len(MODELS):
        raise FileNotFoundError(f"UltraFace, MobileNetV2 and DeepLab must be in {SHARED_DATA}")
    for case in cases:
        source = case.read()
        path = folder / f"{case.short_name}.{'tflite' if is_tflite(source) else 'onnx'}"
        path.write_bytes(source if is_tflite(source) else with_constant_weights(source))
        files[path] = case.inputs
    return files


def measure_daemon(files: Files, device: str, cache: Path) -> tuple[str, float]:
    """Return a description of the daemon, and its PSS. The inputs are saved for the engines."""
    with Daemon(cache_dir=cache) as daemon, contextlib.ExitStack() as held:
        client, lanes, devices = daemon.connect(), list(trilane.Priority), set()
        for path, given in files.items():
            model = client.load(path, device=device, warm=lanes, timeout_ms=None)
            held.enter_context(model)
            inputs = given or random_inputs(model.inputs)
            np.savez(path.with_suffix(".npz"), **inputs)
            run_everywhere(daemon, model, inputs)
            devices.add(f"`{model.device}`")
        workers = len(daemon.settled()["workers"])
        return f"The daemon: {workers} workers, on {' and '.join(sorted(devices))}", pss_mb(daemon)


def measure_engines(paths: Iterable[Path]) -> float:
    command = [sys.executable, "-m", "benchmarks.support.engine_process", *paths]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout or not process.stdout.readline():
            raise RuntimeError("the engines' process ended before it had run the models")
        return psutil.Process(process.pid).memory_full_info().pss / MB


def main() -> None:
    arguments = options(__doc__, device="auto")
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, SPAWN) as apart:
            files = apart.submit(write_files, Path(folder)).result()
        daemon, ours_mb = measure_daemon(files, arguments.device, Path(folder, "cache"))
        theirs_mb = measure_engines(files)
    ratio = ours_mb / theirs_mb
    print_report(
        ["The five models are held by", "PSS, MB", "÷ one process", "Target", "Met"],
        [
            ["One process, with onnxruntime and LiteRT", f"{theirs_mb:.0f}", "", "", ""],
            [daemon, f"{ours_mb:.0f}", f"{ratio:.2f}x", f"{TARGET}x", yes_or_no(ratio <= TARGET)],
        ],
    )


if __name__ == "__main__":
    main()
