"""Where machine code lives in a daemon, and what happens on a host that cannot have any."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import trilane
from tests.support import models
from tests.support.models import X
from tests.workers.compute.models import Builder, noise
from trilane.workers.compute.native import target

FORBID_EXECUTABLE_FILES = """
import ctypes, os, struct, sys

def forbid():
    '''Have the kernel refuse every new executable mapping, as SELinux can.'''
    libc = ctypes.CDLL(None, use_errno=True)
    mmap, mprotect = {"x86_64": (9, 10), "aarch64": (222, 226)}[os.uname().machine]
    load, equal, has, give = 0x20, 0x15, 0x45, 0x06
    rules = [(load, 0, 0, 0), (equal, 1, 0, mmap), (equal, 0, 3, mprotect), (load, 0, 0, 32)]
    rules += [(has, 0, 1, 4), (give, 0, 0, 0x50001), (give, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(program)), 0, 0) == 0

if "trilane.workers" in sys.orig_argv:
    import blake3, numpy.random, trilane.workers.compilation.service, trilane.workers.forkserver
    import trilane.workers.compute.importers.reading
    forbid()
"""

REFUSE_TO_PROTECT = """
import errno
from trilane.runtime.system import linux

def protect(*_):
    raise PermissionError(errno.EACCES, "Permission denied")

linux.protect = protect
"""


def customised(folder, code):
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


def maps(pid):
    return Path(f"/proc/{pid}/maps").read_text()


def executable_files(daemon, name):
    """The inodes of the executable mappings with this name, in each worker."""
    pattern = rf"^\S+ r-xp \S+ \S+ (\d+) +\S*{name}"
    return [re.findall(pattern, maps(w["pid"]), re.M) for w in daemon.settled()["workers"]]


def layer():
    b = Builder()
    return b.build(b.Relu(b.MatMul(b.input("x", (None, 4)), noise(4, 20))))


def check_layer(model):
    for rows in (1, 7):
        x = noise(rows, 4)
        np.testing.assert_allclose(model.run(x)[0], (x @ noise(4, 20)).clip(0), atol=1e-5)


def test_workers_share_one_copy_of_the_code_and_no_lasting_process_holds_llvm(serve):
    daemon = serve(cache_mb=0)
    check_layer(model := daemon.connect().load(layer(), warm=list(trilane.Priority)))
    first, *others = executable_files(daemon, "trilane-image")
    assert model.device == "core" and len(first) == 1 and others == [first, first]
    assert not any("llvmlite" in maps(process.pid) for process in daemon.processes())


def test_code_that_cannot_run_in_place_runs_from_a_sealed_copy(serve, tmp_path):
    """So it is with a cache folder that is mounted noexec."""
    daemon = serve(env=customised(tmp_path, REFUSE_TO_PROTECT))
    check_layer(model := daemon.connect().load(layer(), warm=list(trilane.Priority)))
    assert model.device == "core"
    assert [len(found) for found in executable_files(daemon, "trilane-code")] == [1, 1, 1]


def core_of(client):
    return next(device for device in client.devices() if device.name == "core")


def test_a_host_that_forbids_executable_memory_gets_the_numpy_kernels(serve, tmp_path):
    client = serve(env=customised(tmp_path, FORBID_EXECUTABLE_FILES)).connect()
    check_layer(client.load(layer(), device="core"))
    core = core_of(client)
    assert core.status == "ready" and re.search("numpy.*forbids executable memory", core.detail)


@pytest.mark.parametrize(("chosen", "cause"), [("none", "is 'none'"), ("mmx", "has only")])
def test_without_an_instruction_set_auto_prefers_the_engine(serve, chosen, cause):
    client = serve(env={"TRILANE_ISA": chosen}).connect()
    assert cause in core_of(client).detail and client.load(models.add()).device == "onnxruntime"
    assert client.load(models.add(), device="core").run(X)[0].tolist() == [1, 2, 3, 4]


def test_an_unknown_processor_is_named_as_the_cause(monkeypatch):
    monkeypatch.delenv(target.CHOICE, raising=False)
    monkeypatch.setattr(target, "processor_flags", lambda: ("sse2", "avx"))
    assert target.host() == (None, "the processor has neither AVX2 nor NEON")


def test_a_native_core_names_its_instruction_set(client):
    core = core_of(client)
    wanted = {"x86_64": "avx", "aarch64": "neon"}[os.uname().machine]
    assert core.detail is None and wanted in core.version


def test_a_bad_index_fails_its_request_and_not_its_worker(daemon, client):
    b = Builder()
    model = client.load(b.build(b.Gather(noise(5, 64), b.input("ids", (None,), np.int64))))
    workers = [worker["pid"] for worker in daemon.settled()["workers"]]
    for index in (5, -6, 2**40, -(2**63)):
        with pytest.raises(trilane.InvalidDataError, match=f"index {index}, out of range for 5"):
            model.run([0, index])
    np.testing.assert_array_equal(model.run([4, -5])[0], noise(5, 64)[[4, 0]])
    assert [worker["pid"] for worker in daemon.settled()["workers"]] == workers
