"""Compiled models on disk, and equal models in memory."""

import os
import shutil
import stat

import numpy as np
import pytest

from tests.support import models
from tests.support.daemon import mapped, memfds
from tests.support.models import X
from tests.support.waiting import until
from trilane import InvalidDataError, TensorInfo

MIB = 2**20


def heavy(seed):
    """Its image has a little over 0.3 MiB."""
    return models.add(np.full(80_000, seed), [80_000])


def from_disk(daemon, client, source, device="core", value=1):
    """Load the model and run it. True if its worker has it from the cache."""
    with client.load(source, device=device, timeout_ms=None) as model:
        assert (model.run(np.zeros(model.inputs[0].shape))[0] == value).all()
        found = any(path.endswith(".image") for p in daemon.processes() for path in mapped(p))
    until(lambda: not daemon.settled()["models"])
    until(lambda: not any(".image" in path for p in daemon.processes() for path in mapped(p)))
    return found


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "cache"


def test_an_image_is_kept_by_content_and_device_privately_and_for_the_next_daemon(serve, folder):
    daemon = serve(cache_dir=folder)
    client = daemon.connect()
    loads = [(heavy(1), "core", 1), (heavy(2), "core", 2), (heavy(1), "onnxruntime", 1)]
    assert not any(from_disk(daemon, client, *load) for load in loads)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()] == [0o600] * 3
    daemon.kill()
    daemon.start()
    assert all(from_disk(daemon, client, *load) for load in loads)


def test_a_large_file_is_looked_up_in_place_and_still_outlives_a_restart(serve, folder, tmp_path):
    daemon = serve(cache_dir=folder)
    client, path = daemon.connect(), tmp_path / "m.onnx"
    for value in (1, 2):
        path.write_bytes(models.add(np.full(3 * MIB, value), [3 * MIB]))
        assert [from_disk(daemon, client, path, value=value) for _ in range(2)] == [False, True]
    model = client.load(path, device="core", timeout_ms=None)
    path.write_bytes(b"gone")
    daemon.kill()
    shutil.rmtree(folder)
    daemon.start()
    assert model.run(np.zeros(3 * MIB))[0][0] == 2


def test_another_version_of_the_compiler_compiles_again(serve, folder, tmp_path):
    first = serve(cache_dir=folder)
    from_disk(first, first.connect(), heavy(1))
    (tmp_path / "sitecustomize.py").write_text("import trilane.runtime as r; r.VERSION = '9'")
    second = serve(cache_dir=folder, env={"PYTHONPATH": str(tmp_path)})
    assert not from_disk(second, second.connect(), heavy(1))


def test_a_damaged_entry_is_made_again(serve, folder):
    daemon = serve(cache_dir=folder)
    client = daemon.connect()
    from_disk(daemon, client, heavy(2), value=2)
    (other,) = folder.iterdir()
    from_disk(daemon, client, heavy(1))
    (entry,) = set(folder.iterdir()) - {other}
    good = entry.read_bytes()
    flipped = good[:9000] + bytes([good[9000] ^ 1]) + good[9001:]
    for bad in (b"", good[:7], good[:-1], flipped, bytes(len(good)), other.read_bytes()):
        entry.write_bytes(bad)
        assert not from_disk(daemon, client, heavy(1))
        assert entry.read_bytes() == good


def test_the_least_recently_used_go_first_and_other_files_stay(serve, folder):
    folder.mkdir(parents=True, mode=0o755)
    (folder / "notes.image").write_bytes(bytes(2 * MIB))
    daemon = serve(cache_dir=folder, cache_mb=1)
    client = daemon.connect()
    hits = [from_disk(daemon, client, heavy(n), value=n) for n in (1, 2, 3, 1, 4, 1, 3, 2)]
    assert hits == [False, False, False, True, False, True, True, False]
    from_disk(daemon, client, models.add(np.ones(MIB), [MIB]))
    assert len(list(folder.iterdir())) == 4 and (folder / "notes.image").exists()


@pytest.mark.parametrize("trouble", ["off", "no folder", "open to all", "full"])
def test_a_cache_that_cannot_be_used_costs_speed_only(serve, tmp_path, trouble):
    folder, settings = tmp_path / "cache", {}
    if trouble == "no folder":
        folder = "/proc/version/cache"
    elif trouble == "open to all":
        folder.mkdir()
        folder.chmod(0o777)
    elif trouble == "full":
        (tmp_path / "sitecustomize.py").write_text(FULL_DISK)
        settings = {"env": {"PYTHONPATH": str(tmp_path)}}
    daemon = serve(cache_dir=folder, cache_mb=0 if trouble == "off" else 9, **settings)
    client = daemon.connect()
    assert not any(from_disk(daemon, client, heavy(1)) for _ in range(2))
    assert ("cannot cache" in daemon.log) == (trouble != "off")
    assert not os.path.isdir(folder) or not os.listdir(folder)


FULL_DISK = """
import os, tempfile
real = tempfile.mkstemp
tempfile.mkstemp = lambda **options: (os.open("/dev/full", os.O_WRONLY), real(**options)[1])
"""


def test_equal_models_are_one_until_their_last_holder_leaves(serve):
    daemon = serve(cache_mb=0)
    first, second = daemon.connect(), daemon.connect()
    mine = first.load(models.add(), device="core")
    yours, again = second.load(models.add(), priority="high"), second.load(models.add())
    (row,) = daemon.stats()["models"]
    assert (row["references"], row["warm"]) == (3, ["mid", "high"])
    assert memfds(daemon.processes()[0]).count("trilane-image") == 1

    wide = first.load(models.add(), output_info=TensorInfo(dtype="float64"))
    assert (wide.run(X)[0].dtype, mine.run(X)[0].dtype) == (np.float64, np.float32)
    first.close()
    again.close()
    until(lambda: [m["references"] for m in daemon.stats()["models"]] == [1])
    assert yours.run(X)[0].tolist() == [1, 2, 3, 4]
    yours.close()
    until(lambda: not any("trilane-image" in memfds(p) for p in daemon.processes()))


def test_each_holder_hears_its_own_name_for_a_shared_model(client, tmp_path):
    loaded = []
    for name in ("mine", "yours"):
        (tmp_path / name).write_bytes(models.repeat())
        loaded.append(client.load(tmp_path / name, device="core"))
    for model in loaded:
        with pytest.raises(InvalidDataError, match=f"of '{model.name}' needs a buffer"):
            model.run([1.0], [9, 9], out=[client.buffer(1, "f")])
