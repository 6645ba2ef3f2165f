"""Finding the daemon from C. The cases have "temporary" for /tmp, and "system" for /run/trilane."""

import os
import socket
import tempfile
from pathlib import Path

import pytest

from tests.support.c_programs import finish
from tests.support.scripts import next_line, script
from tests.support.users import as_user
from tests.support.waiting import PATIENCE_S

OWN, STRANGER = f"trilane-{os.geteuid()}", 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory(prefix="tl-", dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def connect(run, home):
    def connect(*address, **variables):
        return run(None, "connects", *address, cwd=home, **{"XDG_RUNTIME_DIR": "", **variables})

    return connect


def test_the_addresses_are_tried_in_the_manuals_order(daemon, connect, home):
    assert connect(daemon.address, TRILANE_ADDRESS="absent") == "ok: \n"
    assert connect(TRILANE_ADDRESS="~/d", HOME=str(daemon.folder)) == "ok: \n"
    assert connect().startswith(f"unavailable: no daemon is serving at temporary/{OWN} or system.")
    assert f"{home}/{OWN} or system" in connect(XDG_RUNTIME_DIR=str(home))
    assert "temporary" in connect(XDG_RUNTIME_DIR=str(home / "absent"))
    (home / OWN).symlink_to(daemon.address)
    assert connect(XDG_RUNTIME_DIR=str(home), TRILANE_ADDRESS="") == "ok: \n"
    (home / "system").symlink_to(daemon.address)
    assert connect() == "ok: \n"
    assert connect(TRILANE_ADDRESS="absent").startswith(
        "unavailable: no daemon is serving at absent."
    )


@pytest.mark.parametrize("address", ["", "tcp://nowhere", "a" * 99])
def test_a_bad_address_is_refused(address, connect):
    assert connect(address).startswith("invalid_argument: the address")


def test_the_longest_address_works(daemon, connect, home):
    (home / ("a" * 98)).symlink_to(daemon.address)
    assert connect("a" * 98) == "ok: \n"


@needs_root
def test_a_private_address_that_a_stranger_owns_is_refused(daemon, connect, home):
    (home / OWN).symlink_to(daemon.address)
    os.lchown(home / OWN, STRANGER, -1)
    refusal = connect(XDG_RUNTIME_DIR=str(home))
    assert refusal.startswith("permission_denied") and f"user {STRANGER}" in refusal
    assert connect(home / OWN) == "ok: \n"
    os.chown(home, STRANGER, -1)  # As after `su`.
    assert "temporary" in connect(XDG_RUNTIME_DIR=str(home))


@needs_root
def test_a_private_address_at_which_a_stranger_listens_is_refused(connect, home):
    (home / OWN).mkdir()
    (home / OWN).chmod(0o777)
    listen = """
        import socket
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        sock.bind(sys.argv[1]), sock.listen(), print(), input()
    """
    with script(listen, home / OWN / "lifeline", prefix=as_user(STRANGER)) as stranger:
        next_line(stranger)
        assert f"belongs to user {STRANGER}" in connect(XDG_RUNTIME_DIR=str(home))


def test_it_waits_for_a_daemon_and_gives_its_name(daemon, start, home):
    process = start(None, "connects", home / "later", WAITS="1", NAME="kamera é")
    assert next_line(process) == "waiting"
    (home / "later").symlink_to(daemon.address)
    assert next_line(process) == "ok:"
    assert "kamera é" in [app["name"] for app in daemon.stats()["apps"]]
    finish(process)


def test_it_waits_past_a_daemon_that_is_ending(daemon, start, home):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as ending:
        ending.settimeout(PATIENCE_S)
        ending.bind(str(home / "lifeline"))
        ending.listen()
        process = start(None, "connects", home, WAITS="1")
        with ending.accept()[0]:
            (home / "lifeline").unlink()
            (home / "lifeline").symlink_to(Path(daemon.address) / "lifeline")
    assert finish(process) == "waiting\nok: \n"


def test_a_refusal_has_the_daemons_code_and_reason(serve, connect):
    daemon = serve(max_clients=1)
    daemon.connect()
    refusal = connect(daemon.address)
    assert refusal.startswith("resource_exhausted") and "max_clients" in refusal
