"""A compiler process, with the test as its broker."""

import socket
import subprocess
import sys

import pytest

from tests.support import models
from trilane.runtime.protocol.channel import encode, socket_pair
from trilane.runtime.protocol.client import Load
from trilane.runtime.system import shm

COMPILER = """
import socket
from trilane.runtime.protocol.channel import Channel
from trilane.runtime.config.settings import Settings
from trilane.runtime.protocol.worker import TASKS
from trilane.workers.backends.registry import Registry
from trilane.workers.compilation.service import Compiler

Compiler(Channel(socket.socket(fileno=0), TASKS), Settings(), Registry(())).serve()
"""


@pytest.mark.parametrize("hears_the_offer", [False, True])
def test_a_broker_that_dies_is_not_logged_as_a_failing_backend(hears_the_offer):
    broker, far_end = socket_pair()
    source = models.add()
    file = shm.frozen_copy("model", source)
    socket.send_fds(broker, [encode(Load(0, "", "core", (), len(source), ()))], [file.number])
    if not hears_the_offer:
        broker.close()
    with far_end:
        compiler = subprocess.Popen(
            [sys.executable, "-c", COMPILER], stdin=far_end, stderr=subprocess.PIPE, text=True
        )
    with compiler, broker:
        if hears_the_offer:
            assert b"core" in broker.recv(4096)
            broker.close()
        assert compiler.stderr.read() == ""
    assert compiler.returncode == 0
