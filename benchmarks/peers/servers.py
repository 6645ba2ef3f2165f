"""Installing the peers, each in a venv of its own, and running them on loopback."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.peers.sides import HOST, Mosec, Side, Triton, TritonOverGrpc

HERE = Path(__file__).parent
PACKAGES = {"triton": ["nvidia-pytriton==0.7.0"], "mosec": ["mosec==0.9.8", "numpy"]}

_CORES = len(os.sched_getaffinity(0))
_START_S = 120
_TRITON_MODELS = {  # instances, and the rest of the config
    "identity_one": (1, "max_batch_size: 1"),
    "identity_each": (_CORES, "max_batch_size: 1"),
    "identity_batched": (1, "max_batch_size: 8 dynamic_batching {}"),
    "work": (_CORES, "max_batch_size: 1"),
    "niced": (_CORES, "max_batch_size: 1"),
    "levels": (
        _CORES,
        "max_batch_size: 1 dynamic_batching { priority_levels: 2 default_priority_level: 2 }",
    ),
}


def install(folder: Path, name: str) -> Path:
    venv = folder / name
    if not (venv / "bin" / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin" / "pip", "install", "-q", *PACKAGES[name]], check=True)
    return venv


@contextlib.contextmanager
def triton(venv: Path) -> Iterator[list[Side]]:
    version = sysconfig.get_python_version()
    home = venv / f"lib/python{version}/site-packages/pytriton/tritonserver"
    stub = shutil.copy(
        home / f"python_backend_stubs/{version}/triton_python_backend_stub",
        home / "backends/python",
    )
    os.chmod(stub, 0o755)
    with tempfile.TemporaryDirectory() as models:
        for name, (count, config) in _TRITON_MODELS.items():
            (folder := Path(models, name, "1")).mkdir(parents=True)
            shutil.copy(HERE / "triton_model.py", folder / "model.py")
            shutil.copy(HERE / "work.py", folder)
            tensors = (
                f'{side} {{ name: "{x}" data_type: TYPE_FP32 dims: -1 }}'
                for side, x in (("input", "x"), ("output", "y"))
            )
            group = f"instance_group {{ count: {count} kind: KIND_CPU }}"
            (folder.parent / "config.pbtxt").write_text(
                "\n".join(['backend: "python"', config, *tensors, group])
            )
        port, grpc_port = _free_ports(2)
        command = [
            home / "bin/tritonserver",
            f"--model-repository={models}",
            f"--backend-directory={home}/backends",
            f"--http-address={HOST}",
            f"--http-port={port}",
            f"--grpc-address={HOST}",
            f"--grpc-port={grpc_port}",
            *(f"--allow-{name}=false" for name in ("metrics", "sagemaker", "vertex-ai")),
            "--disable-auto-complete-config",
        ]
        paths = {
            "PATH": f"{venv}/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        }
        with _serving(command, paths, Triton(port), TritonOverGrpc(grpc_port)) as started:
            yield started


@contextlib.contextmanager
def mosec(venv: Path) -> Iterator[list[Side]]:
    side = Mosec(*_free_ports(1))
    flags = f"--address={HOST}", f"--port={side.port}", "--timeout=60000", "--log-level=error"
    with _serving([venv / "bin/python", HERE / "mosec_server.py", *flags], {}, side) as started:
        yield started


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in sockets]


@contextlib.contextmanager
def _serving(
    command: Sequence[str | Path], env: Mapping[str, str], *sides: Side
) -> Iterator[list[Side]]:
    """Run a server in a session of its own, as Trilane's daemon is run. Each port is a side."""
    with tempfile.TemporaryFile("w+") as log:
        environment = {**os.environ, **env, "OPENBLAS_NUM_THREADS": "1"}
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            give_up_at = time.monotonic() + _START_S
            while not all(side.answers() for side in sides):
                if process.poll() is not None or time.monotonic() > give_up_at:
                    log.seek(0)
                    raise SystemExit(f"{sides[0].name} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield [replace(side, pid=process.pid) for side in sides]
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
