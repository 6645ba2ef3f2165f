"""A fork server's entry point. The broker passes it a socket, the settings as JSON, and a role."""

from __future__ import annotations

import os
import socket
import sys
from typing import cast

import msgspec

from trilane.runtime.config.settings import Settings
from trilane.runtime.protocol.worker import Role
from trilane.runtime.system import linux
from trilane.workers import signals


def main(broker_fd: str, settings_json: str, role: Role) -> None:
    linux.die_with_parent()
    signals.leave_to_broker()
    settings = msgspec.json.decode(settings_json, type=Settings)
    assert isinstance(settings.cpus, tuple), "the daemon has chosen its CPUs by now"
    # Libraries count the CPUs as they are imported, and the inherited mask may lack the daemon's.
    linux.set_affinity([0], {*os.sched_getaffinity(0), *settings.cpus})
    from trilane.workers.forkserver import serve_forks  # This is slow, so it comes last.

    serve_forks(socket.socket(fileno=int(broker_fd)), settings, role, settings.cpus)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], cast("Role", sys.argv[3]))
