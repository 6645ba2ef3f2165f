"""Names the inputs and outputs of a TFLite model, which are the same on every device.

They are the main subgraph's own, followed by the states of its recurrent operators that take a
single step. Those would be of no use without a way to hand the state from one request to the next.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from trilane.runtime.errors import InvalidModelError
from trilane.runtime.protocol.records import StatePairs
from trilane.workers.compute.importers.from_tflite.file import File, Subgraph
from trilane.workers.compute.limits import MAX_LIST

_STATES = {"LSTM": slice(18, 20), "RNN": slice(4, 5), "SVDF": slice(4, 5)}


class Port(NamedTuple):
    """An input or an output, with the index of its tensor in the main subgraph."""

    tensor: int
    name: str
    aliases: list[str]


class Names:
    """Hands out names that are all different, by adding primes to one that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._latest = set(taken), dict[str, str]()

    def add(self, stem: str) -> str:
        name = self._latest.get(stem, stem)
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        self._latest[stem] = name
        return name


def ports_of(file: File) -> tuple[list[Port], list[Port]]:
    main, states = file.main, _step_states(file.main)
    inputs, outputs = (
        _named(main, [*own, *(i for i in states if i not in own)], aliases)
        for own, aliases in ((main.inputs, file.input_aliases), (main.outputs, file.output_aliases))
    )
    return inputs, outputs


def state_pairs(file: File) -> StatePairs:
    """Pair the output and the input of each state that is no input of the file's own."""
    inputs, outputs = ({x.tensor: i for i, x in enumerate(side)} for side in ports_of(file))
    added = list(inputs.items())[len(set(file.main.inputs)) :]
    return tuple((outputs[tensor], index) for tensor, index in added)


def _step_states(main: Subgraph) -> list[int]:
    operands = (x.inputs[_STATES[x.name]] for x in main.operators if x.name in _STATES)
    states = {i: None for part in operands for i in part if i != -1 and main.tensors[i].is_variable}
    if len(states) > MAX_LIST:
        raise InvalidModelError(f"the model has {len(states):,} states; the limit is {MAX_LIST:,}")
    return list(states)


def _named(main: Subgraph, indices: list[int], aliases: list[tuple[str, int]]) -> list[Port]:
    names, others = Names(), defaultdict[int, list[str]](list)
    for alias, index in aliases:
        others[index] += [alias] if alias and alias.isprintable() else []
    return [Port(i, names.add(main.tensor_name(i)), others.pop(i, [])) for i in indices]
