"""The ``kernel`` decorator, and what identifies a kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import wraps
from typing import NamedTuple, ParamSpec

_P = ParamSpec("_P")


class Kernel(NamedTuple):
    """A function that writes code, with the parameters to call it with."""

    write: Callable[..., None]
    parameters: tuple[Hashable, ...]


def kernel(write: Callable[_P, None]) -> Callable[_P, Kernel]:
    """Make a function return its ``Kernel``. Its body runs only when that is compiled."""

    @wraps(write)
    def name(*parameters: _P.args, **_: _P.kwargs) -> Kernel:
        return Kernel(write, parameters)

    return name
