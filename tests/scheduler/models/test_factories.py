"""What a reload notices of a Python model: its code, and the files that its factory reads."""

import os
import py_compile

import numpy as np
import psutil
import pytest

import trilane
from tests.scheduler.models.test_versions import added_by, versions
from tests.support import models
from tests.support.daemon import stop_being
from tests.support.site import factory

HERE = "import os, pathlib, subprocess; here = pathlib.Path(__file__).parent\n"
RUN_ONNX = (
    "__import__('onnxruntime').InferenceSession(str(here / 'weights'))"
    ".run(None, {'x': np.zeros(4, 'f')})[0][0]"
)
LATE_IMPORT = "def make(): return run\ndef run(x):\n    import helper\n    return x + helper.AMOUNT"


def workers_of(daemon, name):
    (model,) = versions(daemon, name)
    return [psutil.Process(w["pid"]) for w in daemon.settled()["workers"] if model in w["models"]]


def as_module(amount):
    return f"AMOUNT = {amount}"


@pytest.mark.parametrize(
    ("source", "file", "content", "is_known"),
    [
        (factory("helper.AMOUNT", "import helper"), "helper.py", as_module, True),
        (factory("sub.AMOUNT", "from space import sub"), "space/sub.py", as_module, True),
        (factory("lib.AMOUNT", "import lib"), "site-packages/lib.py", as_module, True),
        (factory("np.loadtxt(here / 'weights')", HERE), "weights", str, True),
        (factory("len(os.listdir(here / 'labels'))", HERE), "labels/{}", str, True),
        (factory(RUN_ONNX, HERE), "weights", models.add, False),
        (factory("int(subprocess.check_output(['cat', here / 'w']))", HERE), "w", str, False),
        (LATE_IMPORT, "helper.py", as_module, False),
    ],
    ids=["module", "namespace", "library", "file", "folder", "native", "program", "late import"],
)
def test_a_change_to_what_the_factory_read_replaces_the_model(
    start, site, source, file, content, is_known
):
    site.write(file.format(1), content(1))
    daemon, client = start({"import_path": site.folder / "site-packages"}, m=source)
    model = client.model("m")
    assert added_by(model) == 1
    workers = workers_of(daemon, "m")
    site.write("unrelated", "")
    assert client.reload()["unchanged" if is_known else "changed"] == ["m"]
    assert (workers_of(daemon, "m") == workers) is is_known
    site.write(file.format(2), content(22 if "site-packages" in file else 2))
    assert client.reload()["changed"] == ["m"]
    assert added_by(model) == (22 if "site-packages" in file else 2)
    stop_being(workers)


def test_an_edit_that_a_pyc_file_would_miss_is_seen(start, site):
    _, client = start(m=factory(1))
    path = site.folder / "m_code.py"
    py_compile.compile(path)
    before = path.stat()
    site.install(m=factory(2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert client.reload()["changed"] == ["m"] and added_by(client.model("m")) == 2


def test_a_worker_that_replaces_a_dead_one_runs_the_code_that_was_installed(start, site):
    site.write("helper.py", as_module(1))
    daemon, client = start(m=factory("helper.AMOUNT", "import helper"))
    model = client.model("m")
    (site.folder / "helper.py").unlink()
    site.install(m="def make(:")
    with pytest.raises(trilane.OperationFailedError):
        client.reload()
    for worker in (workers := workers_of(daemon, "m")):
        worker.kill()
    stop_being(workers)
    daemon.settled()
    assert added_by(model) == 1


def test_a_module_that_a_plug_in_shares_is_imported_afresh(start, site):
    plug_in = "from trilane.backend import CustomOperator\nclass Op(CustomOperator): name = 'Op'\n"
    _, client = start({"backend": "m_code:Op"}, m=factory(1, plug_in))
    model = client.model("m")
    site.install(m=factory(2, plug_in))
    assert client.reload()["changed"] == ["m"] and added_by(model) == 2


def test_import_path_is_reloaded_too(start, site):
    for amount in (1, 2):
        site.write(f"v{amount}/release.py", factory(amount))
    _, client = start()
    site.models["m"] = "release:make"
    for amount in (1, 2):
        site.configure(f"import_path = ['v{amount}']")
        assert client.reload()["need_restart"] == [] and added_by(client.model("m")) == amount


def test_conversions_apply_to_a_function_that_declares_its_tensors(start):
    _, client = start(m=factory(1), bare="def make(): return abs")
    model = client.model("m", output_info=trilane.TensorInfo(dtype="uint8", quant=(0.5, 1)))
    assert model.outputs[0].dtype == np.uint8 and model.run(models.X)[0].tolist() == [3, 5, 7, 9]
    with pytest.raises(trilane.InvalidArgumentError, match="entry for 'z', but the inputs are"):
        client.model("m", input_info={"z": trilane.TensorInfo(dtype="uint8")})
    with pytest.raises(trilane.InvalidArgumentError, match="declares no tensors"):
        client.model("bare", input_info=trilane.TensorInfo(dtype="uint8"))
