"""Asking for a reload: the command, the signal, refusals, and reloads that overlap."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import trilane
import trilane.aio
from tests.contract.test_users import CAMERA, GROUP, needs_root
from tests.scheduler.models.test_versions import added_by, versions
from tests.support import models
from tests.support.daemon import TRILANE, signal_each
from tests.support.site import factory
from tests.support.users import as_user
from tests.support.waiting import PATIENCE_S, until

GATED = """
    import pathlib, time
    here = pathlib.Path(__file__).parent
    (here / "entered").touch()
    while not (here / "gate").exists():
        time.sleep(0.01)
"""


def command(daemon, *flags, prefix=()):
    line = [*prefix, *TRILANE, "reload", f"--address={daemon.address}", *flags]
    return subprocess.run(line, capture_output=True, text=True, timeout=4 * PATIENCE_S)


def test_the_command_says_what_it_did_and_flags_still_win(start, site):
    flagged = f"flag={site.write('flag.onnx', models.add(7))}"
    contents = {"same": models.add(1), "new": models.add(2), "gone": models.add(3)}
    daemon, client = start({"model": flagged, "drain_ms": 9}, **contents)
    site.install(new=models.add(4), gone=None, more=factory(5), flag=models.add(6))
    site.configure("policy = 'fair'\ndrain_ms = 10")
    done = command(daemon)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "Added: more.",
        "Changed: new.",
        "Removed: gone.",
        "Unchanged: same, flag.",
        "These settings have changed, and need a restart: policy.",
    ]
    names = ["same", "new", "more", "flag"]
    assert [added_by(client.model(name)) for name in names] == [1, 4, 5, 7]
    again = json.loads(command(daemon, "--json").stdout)
    assert again["unchanged"] == names


def test_whatever_is_bad_leaves_everything_as_it_was(start, site):
    daemon, client = start(a=models.add(1), b=models.add(2), c=factory(3))
    handles, before = [client.model(name) for name in "abc"], daemon.stats()["models"]
    in_a_worker = "3 / ('compile' in open('/proc/self/comm').read())"
    for spoil, complaint in [
        (lambda: site.install(b=models.add(2)[:40]), "cannot install the model 'b' from"),
        (lambda: (site.folder / "b.bin").unlink(), "b.bin' does not exist"),
        (lambda: site.install(c="def make(:"), "SyntaxError"),
        (lambda: site.install(c="import os; os._exit(3)"), "exited with status 3"),
        (lambda: site.install(c="import sys; sys.exit('no weights')"), "exit.'no weights'"),
        (lambda: site.install(c=factory(in_a_worker)), "'c_code:make': the backend raised Zero"),
        (lambda: site.configure("[model"), "trilane.toml: is not valid TOML"),
        (lambda: site.configure("polcy = 1"), "Did you mean 'policy'"),
        (site.config.unlink, "trilane.toml: cannot be read"),
    ]:
        site.install(a=models.add(9), b=models.add(2), c=factory(3))
        spoil()
        with pytest.raises(trilane.TrilaneError, match=f"nothing was reloaded: .*{complaint}"):
            client.reload()
        assert list(map(added_by, handles)) == [1, 2, 3] and daemon.stats()["models"] == before
    done = command(daemon)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


def test_sighup_reloads_and_logs_even_if_every_process_gets_it(start, site):
    daemon, client = start(m=models.add(1))
    model, family = client.model("m"), daemon.processes()
    site.install(m=models.add(2))
    signal_each(reversed(family), signal.SIGHUP)  # The broker is last: its reload retires workers.
    until(lambda: "reloaded. Changed: m." in daemon.log)
    assert added_by(model) == 2 and "killed" not in daemon.log
    site.install(m=b"nonsense")
    daemon.process.send_signal(signal.SIGHUP)
    until(lambda: "ERROR: nothing was reloaded: cannot install the model 'm'" in daemon.log)
    assert added_by(model) == 2


def test_sighup_during_the_start_waits_for_it(start, site):
    daemon, _ = start()
    daemon.kill()
    site.install(m=factory(1, GATED))
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(daemon.start)
        until((site.folder / "entered").exists)
        site.install(n=models.add(2))
        daemon.process.send_signal(signal.SIGHUP)
        (site.folder / "gate").touch()
        starting.result()
    until(lambda: "Added: n." in daemon.log)


@pytest.mark.daemon
async def test_an_embedded_daemon_reads_its_files_again(site):
    path = site.write("m.onnx", models.add(1))
    async with trilane.aio.embedded(cores=1, model={"m": path}) as client:
        model = await client.model("m")
        site.write("m.onnx", models.add(2))
        os.kill((await client.stats())["pid"], signal.SIGHUP)
        await client.reload()
        assert (await model.run(models.X))[0][0] == 2


def test_those_who_ask_during_a_reload_share_the_next(start, site):
    daemon, client = start(m=factory(1))
    site.install(m=factory(2, GATED))
    with ThreadPoolExecutor() as threads:
        first = threads.submit(client.reload)
        until((site.folder / "entered").exists)
        site.install(m=factory(3))
        later = [threads.submit(daemon.connect().reload) for _ in range(3)]
        (site.folder / "gate").touch()
        for each in later:
            each.result()
            assert added_by(client.model("m")) == 3
        assert first.result()["changed"] == ["m"]


@pytest.mark.parametrize("process", ["compile", "mid"])
def test_a_factory_that_hangs_gives_way_to_the_next_reload(start, site, process):
    daemon, client = start(m=factory(1))
    model = client.model("m")
    here = f"{process!r} in open('/proc/self/comm').read()"
    site.install(m=factory(2, GATED.replace("while", f"while {here} and")))
    with ThreadPoolExecutor() as threads:
        hung = threads.submit(client.reload)
        until((site.folder / "entered").exists)
        assert added_by(model) == 1
        site.install(m=factory(3))
        assert client.reload() == hung.result()
    assert added_by(model) == 3 and len(versions(daemon, "m")) == 1
    daemon.settled()


def test_a_stop_refuses_the_reload_that_is_under_way(start, site):
    daemon, client = start()
    site.install(m=factory(1, GATED))
    with ThreadPoolExecutor() as threads:
        reloading = threads.submit(client.reload)
        until((site.folder / "entered").exists)
        daemon.process.terminate()
        assert isinstance(reloading.exception(), trilane.UnavailableError)
    assert daemon.process.wait(PATIENCE_S) == 0


@needs_root
def test_another_user_may_not_reload(start):
    daemon, _ = start({"group": GROUP})
    daemon.folder.chmod(0o755)
    done = command(daemon, prefix=as_user(CAMERA, [GROUP]))
    assert done.returncode == 1 and "only root and the daemon's own user" in done.stderr


def test_systemd_hears_of_a_reload_and_of_its_end_even_if_it_is_refused(start, site):
    name = f"trilane-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.settimeout(PATIENCE_S)
        systemd.bind(f"\0{name}")
        daemon, _ = start({"env": {"NOTIFY_SOCKET": f"@{name}"}})
        assert systemd.recv(99) == b"READY=1"
        site.configure("nonsense")
        daemon.process.send_signal(signal.SIGHUP)
        assert systemd.recv(99).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
        assert [systemd.recv(99) for _ in range(2)] == [b"EXTEND_TIMEOUT_USEC=30000000", b"READY=1"]
