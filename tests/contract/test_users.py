"""Sharing one daemon between Unix users."""

import contextlib
import os
import signal
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

import trilane
from tests.support import models
from tests.support.daemon import TRILANE
from tests.support.models import X
from tests.support.raw import RawClient
from tests.support.scripts import next_line, output_of, script
from tests.support.users import as_user

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
GROUP, CAMERA, INDEXER, OUTSIDER = 54300, 54301, 54302, 54303

TRY_EACH_LEVEL = """
    try:
        client = trilane.connect(sys.argv[1])
    except trilane.PermissionDeniedError as error:
        sys.exit(print("shut out:", "--group" in str(error)))
    model = client.load(sys.argv[2], priority="low", timeout_ms=None)
    for level in trilane.Priority:
        try:
            print(model.run(np.zeros(4), priority=level).priority.name, end=" ")
        except trilane.PermissionDeniedError:
            print("denied", end=" ")
"""


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_sockets_are_private_whatever_the_umask(serve):
    old = os.umask(0)
    try:
        daemon = serve()
    finally:
        os.umask(old)
    assert mode_of(daemon.address) == 0o700
    assert {mode_of(path) for path in Path(daemon.address).iterdir()} == {0o600}


def test_a_ceiling_refuses_requests_and_warm_ups_above_it(serve):
    client = serve(max_priority="low", user_priority=f"{os.geteuid()}=MID").connect()
    with pytest.raises(PermissionError, match="up to MID, and asked for HIGH"):
        client.load(models.add(), device="core", priority="high")
    model = client.load(models.add(), device="core", timeout_ms=None)
    job = model.submit(X, priority="high")
    assert isinstance(job.exception(), trilane.PermissionDeniedError)
    assert job.status is trilane.RequestStatus.REJECTED and model.run(X)[0][0] == 1


@needs_root
def test_another_user_is_shut_out_by_default(daemon, files):
    output = output_of(TRY_EACH_LEVEL, daemon.address, files / "add.onnx", prefix=as_user(CAMERA))
    assert output == "shut out: True\n"


@needs_root
def test_a_group_shares_the_daemon_and_the_kernel_says_who_is_who(serve, files):
    daemon = serve(
        group=GROUP, max_priority="low", user_priority=f"{CAMERA}=high", low_yields=False
    )
    assert (mode_of(daemon.address), os.stat(daemon.address).st_gid) == (0o750, GROUP)

    def attempt(uid, *groups):
        arguments = daemon.address, files / "add.onnx"
        return output_of(TRY_EACH_LEVEL, *arguments, prefix=as_user(uid, groups)).strip()

    assert attempt(CAMERA, GROUP) == "LOW MID HIGH"
    assert attempt(INDEXER, GROUP) == "LOW denied denied"
    assert attempt(OUTSIDER) == "shut out: True"
    assert {app["uid"] for app in daemon.stats()["apps"]} == {CAMERA, INDEXER}


@needs_root
@pytest.mark.parametrize("trick", ["directory", "link"])
def test_the_default_address_is_not_trusted_if_another_user_got_there_first(
    serve, monkeypatch, trick
):
    decoy = serve()
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        monkeypatch.setenv("XDG_RUNTIME_DIR", runtime)
        monkeypatch.setattr(
            "trilane.runtime.config.address.SYSTEM_DIRECTORY", Path(runtime, "none")
        )
        default = Path(runtime, "trilane-0")
        if trick == "link":
            default.symlink_to(decoy.address)
        else:
            default.mkdir()
            (default / "lifeline").symlink_to(f"{decoy.address}/lifeline")
        os.lchown(default, OUTSIDER, OUTSIDER)
        with pytest.raises(trilane.PermissionDeniedError, match=f"belongs to user {OUTSIDER}"):
            trilane.connect()
        done = subprocess.run([*TRILANE, "serve"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and f"belongs to user {OUTSIDER}" in done.stderr
    assert decoy.stats()["apps"] == []


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"group": "no-such-group"}, "no group 'no-such-group'"),
        ({"user_priority": {"no-such-user": "high"}}, "no user 'no-such-user'"),
    ],
)
@pytest.mark.daemon
def test_unknown_names_stop_the_start(settings, complaint):
    with pytest.raises(trilane.InvalidArgumentError, match=complaint):
        trilane.embedded(**settings)


@pytest.mark.parametrize(
    ("settings", "count", "limit"),
    [
        ({}, 4, "max_clients"),
        ({"group": os.getegid()}, 2, "max_user_clients"),
        ({"group": os.getegid(), "max_user_clients": 3}, 3, "max_user_clients"),
        ({"max_user_clients": 1}, 1, "max_user_clients"),
    ],
)
def test_how_many_clients_one_user_may_have(serve, settings, count, limit):
    daemon = serve(max_clients=4, **settings)
    clients = [daemon.connect() for _ in range(count)]
    with pytest.raises(trilane.ResourceExhaustedError, match=f"has {count} clients, .* {limit}"):
        daemon.connect()
    clients[0].close()
    assert daemon.connect().load(models.add(), device="core", timeout_ms=None).run(X)[0][0] == 1


@needs_root
def test_a_user_with_many_clients_and_silent_connections_keeps_nobody_else_out(serve):
    code = """
        import socket
        clients, silent, _ = [], [], input()
        try:
            while len(clients) < 4:
                clients.append(trilane.connect(sys.argv[1]))
        except trilane.ResourceExhaustedError:
            pass
        for _ in range(300):
            silent.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            silent[-1].connect(sys.argv[1] + "/lifeline")
        print(len(clients), b"no greeting" in silent[0].recv(1000))
        input()
    """
    daemon = serve(group=GROUP, max_clients=4)
    with (
        script(code, daemon.address, prefix=as_user(INDEXER, [GROUP])) as other,
        RawClient(daemon.address) as slow,
    ):
        print(file=other.stdin, flush=True)
        assert next_line(other) == "2 True"
        slow.hello()
        assert slow.receive()[0] == "welcome"


def test_a_request_finds_its_greeting_behind_silent_connections(daemon):
    with contextlib.ExitStack() as stack:
        daemon.process.send_signal(signal.SIGSTOP)
        stack.callback(daemon.process.send_signal, signal.SIGCONT)
        for _ in range(200):
            silent = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            silent.connect(f"{daemon.address}/lifeline")
        client = stack.enter_context(RawClient(daemon.address))
        client.hello()
        client.order(client.submission(1, 1, [], []))
        daemon.process.send_signal(signal.SIGCONT)
        assert [client.receive()[0] for _ in range(2)] == ["welcome", "outcome"]
