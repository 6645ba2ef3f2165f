"""A template process, started by the broker with its socket and its role."""

from __future__ import annotations

import signal
import socket
import sys
from typing import cast

from trilane.runtime import linux
from trilane.runtime.worker_protocol import Role


def main(broker_fd: str, role: Role) -> None:
    linux.die_with_parent()
    # A service manager signals every process, but the broker decides when we end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from trilane.workers.template import serve_forks  # slow, so after the lines above

    serve_forks(socket.socket(fileno=int(broker_fd)), role)


if __name__ == "__main__":
    main(sys.argv[1], cast("Role", sys.argv[2]))
