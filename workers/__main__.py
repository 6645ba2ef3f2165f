"""A template process, started by the broker with its socket and "normal" or "yielding"."""

from __future__ import annotations

import signal
import socket
import sys

from trilane.runtime import linux


def main(broker_fd: str, mode: str) -> None:
    linux.die_with_parent()
    # A service manager signals every process, but the broker decides when we end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from trilane.workers.template import serve_forks  # slow, so after the lines above

    serve_forks(socket.socket(fileno=int(broker_fd)), yielding=mode == "yielding")


if __name__ == "__main__":
    main(*sys.argv[1:])
