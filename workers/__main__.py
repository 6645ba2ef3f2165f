"""A fork server's entry point. The broker passes it a socket, the settings as JSON, and a role."""

from __future__ import annotations

import signal
import socket
import sys
from typing import cast

import msgspec

from trilane.runtime.config.settings import Settings
from trilane.runtime.protocol.worker import INTERRUPT_SIGNAL, Role
from trilane.runtime.system import linux


def main(broker_fd: str, settings_json: str, role: Role) -> None:
    linux.die_with_parent()
    # A service manager signals every process, but the broker decides when this one ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Every later thread and child inherits this, so only the interrupter ever takes the signal.
    signal.pthread_sigmask(signal.SIG_BLOCK, [INTERRUPT_SIGNAL])
    from trilane.workers.forkserver import serve_forks  # This is slow, so it comes last.

    settings = msgspec.json.decode(settings_json, type=Settings)
    serve_forks(socket.socket(fileno=int(broker_fd)), settings, role)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], cast("Role", sys.argv[3]))
