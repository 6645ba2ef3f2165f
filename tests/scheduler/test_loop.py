import contextlib
import os
import time

from trilane.scheduler.io.loop import SLICE_S, Loop


def test_hurried_input_goes_ahead_of_the_rest_of_a_long_turn():
    order, fds = [], [os.eventfd(1) for _ in range(4)]
    urgent = os.eventfd(0)

    def slow(fd):
        order.append(os.eventfd_read(fd) and "slow")
        if len(order) == 1:
            os.eventfd_write(urgent, 1)
        until = time.monotonic() + 2 * SLICE_S
        while time.monotonic() < until:
            pass

    with contextlib.closing(Loop()) as loop:
        for fd in fds:
            loop.watch(fd, lambda _, fd=fd: slow(fd))
        loop.watch(urgent, lambda _: order.append(os.eventfd_read(urgent) and "urgent"))
        loop.hurry(urgent)
        loop.turn()
    for fd in (*fds, urgent):
        os.close(fd)
    assert order == ["slow", "urgent", "slow", "slow", "slow"]
