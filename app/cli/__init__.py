"""The ``trilane`` command: its parser, its commands, and the helpers that they share.

It may import the clients, the scheduler, the workers and ``runtime``. None of them imports it.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from trilane.cli.parser import build_parser
from trilane.runtime.errors import TrilaneError
from trilane.runtime.text import plain


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Our own errors become one line on stderr."""
    arguments = build_parser().parse_args(argv)
    if arguments.command == "serve":  # SIGHUP waits until the daemon can take it for a reload.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        # A command is imported only when it runs, so `serve` loads neither numpy nor rich.
        module = arguments.command.replace("-", "_")
        command = importlib.import_module(f"trilane.cli.commands.{module}")
        status: int = command.main(arguments)
        sys.stdout.flush()
    except TrilaneError as error:
        print(f"trilane: {plain(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `trilane stats | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # such as a full disk behind stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"trilane: {plain(error)}", file=sys.stderr)
        return 1
    return status
