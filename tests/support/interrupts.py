"""Ctrl-C at a chosen point of a call, where a timer would find each point only by luck."""

import gc
import itertools
import sys
from unittest import mock


def interrupts(call, point):
    """Call ``call`` with Ctrl-C at this point. Return false if it has fewer points than that.

    The points are those at which Python runs a signal's handler: as a Python function begins, and
    as a built-in one returns. In a finaliser Python swallows the interrupt, and the call goes on.
    """
    points, swallowed, caught = itertools.count(), [], False

    def watch(frame, event, _):
        is_point = event in ("call", "c_return") and frame.f_code is not interrupts.__code__
        if is_point and next(points) == point:
            raise KeyboardInterrupt

    with mock.patch("sys.unraisablehook", lambda news: swallowed.append(repr(news.exc_value))):
        gc.disable()  # or earlier garbage would add points
        try:
            sys.setprofile(watch)
            call()
        except KeyboardInterrupt:
            caught = True
        finally:
            sys.setprofile(None)
            gc.enable()
    was_reached = next(points) > point
    assert swallowed == ["KeyboardInterrupt()"] * (was_reached and not caught), f"at point {point}"
    return was_reached
