"""The list of cases."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.workers.compute.native.support.checking import SEED_FACTOR, new_draw


class Case(NamedTuple):
    name: str
    build: Callable
    step_kind: str
    seeds: int
    multiplies_bytes: bool

    def draws(self, machine, rounds=range(SEED_FACTOR)):
        for turn in rounds:
            for seed in range(turn * self.seeds, (turn + 1) * self.seeds):
                draw = new_draw(machine, self.name, seed)
                self.build(draw)
                yield draw


CASES: list[Case] = []


def case(step_kind, seeds=1, each=None, *, multiplies_bytes=False):
    """Register a function that draws a graph for the kind of step that has this name.

    ``each`` makes one case for each of its names, and the function also gets that name's item.
    """

    def register(function):
        variants = {f"-{name}": [item] for name, item in each.items()} if each else {"": []}
        for suffix, extra in variants.items():
            build = partial(_build, function, extra)
            CASES.append(
                Case(function.__name__ + suffix, build, step_kind, seeds, multiplies_bytes)
            )
        return function

    return register


def _build(function, extra, draw):
    function(draw, *extra)


def by_name(*classes):
    return {kind.__name__: kind for kind in classes}
