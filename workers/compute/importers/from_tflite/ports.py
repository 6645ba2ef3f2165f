"""Names the inputs and outputs of a TFLite model, which are the same on every device.

They are the main subgraph's own, followed by the states of its recurrent operators that take a
single step. Those would be of no use without a way to hand the state from one request to the next.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from trilane.runtime.errors import InvalidModelError
from trilane.workers.compute.importers.from_tflite.file import File, Subgraph
from trilane.workers.compute.limits import MAX_LIST

_STATES = {"LSTM": slice(18, 20), "RNN": slice(4, 5), "SVDF": slice(4, 5)}


class Port(NamedTuple):
    """An input or an output, with the index of its tensor in the main subgraph."""

    tensor: int
    name: str
    aliases: list[str]


def ports_of(file: File) -> tuple[list[Port], list[Port]]:
    main = file.main
    operands = (x.inputs[_STATES[x.name]] for x in main.operators if x.name in _STATES)
    states = {i: None for part in operands for i in part if i != -1 and main.tensors[i].is_variable}
    if len(states) > MAX_LIST:
        raise InvalidModelError(f"the model has {len(states):,} states; the limit is {MAX_LIST:,}")
    inputs, outputs = (
        _named(main, [*own, *(i for i in states if i not in own)], aliases)
        for own, aliases in ((main.inputs, file.input_aliases), (main.outputs, file.output_aliases))
    )
    return inputs, outputs


def _named(main: Subgraph, indices: list[int], aliases: list[tuple[str, int]]) -> list[Port]:
    """Name tensors, adding primes to a name that is taken."""
    ports, others = dict[str, Port](), defaultdict[int, list[str]](list)
    for alias, index in aliases:
        others[index] += [alias] if alias and alias.isprintable() else []
    latest: dict[str, str] = {}
    for index in indices:
        name = latest.get(stem := main.tensor_name(index), stem)
        while name in ports:
            name += "'"
        latest[stem] = name
        ports[name] = Port(index, name, others.pop(index, []))
    return list(ports.values())
