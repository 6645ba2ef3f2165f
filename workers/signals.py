"""How fork servers and their children take signals, and what a model's subprocesses inherit."""

from __future__ import annotations

import os
import signal

from trilane.runtime.protocol.worker import INTERRUPT_SIGNAL

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def leave_to_broker() -> None:
    """Outlive SIGINT, SIGTERM and SIGHUP, which a service manager may send to every process.

    They are caught and not ignored, since a program that is executed would go on ignoring them.
    """
    for number in _ENDING:
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, exit statuses would be lost.
    # Every later thread and child inherits this, so only the interrupter ever takes the signal.
    signal.pthread_sigmask(signal.SIG_SETMASK, [INTERRUPT_SIGNAL])


def restore_in_forks() -> None:
    """Let signals end the processes that this one forks, as ``multiprocessing`` expects.

    They are blocked during the fork, so that one that is sent at once is not lost.
    """

    def restore() -> None:
        for number in _ENDING:
            if signal.getsignal(number) is _do_nothing:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [*_ENDING, INTERRUPT_SIGNAL])

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING),
        after_in_child=restore,
    )


def _do_nothing(*_: object) -> None:
    pass
