"""A client's messages, and Hypothesis strategies that damage them."""

import copy

import msgpack
from hypothesis import strategies as st

from tests.support.raw import INPUTS, MID, OUTPUTS

MESSAGES = [
    ["hello", 1, bytes(16), "name"],
    ["join", bytes(16), 1],
    ["attach", 2],
    ["detach", 1],
    ["load", 2, "name", "core", [MID], 10, [["weights.bin", 10, 4]]],
    ["submit", 1, 1, MID, 1e9, 5.0, 0, 0, INPUTS, OUTPUTS],
    ["cancel", 1],
    ["unload", 1],
]

_EDGES = st.sampled_from([0, 1, 2, 3, -1, 2**16, 2**31, 2**32, 2**62, 2**63, 2**64 - 1, -(2**63)])
_SCALARS = _EDGES | st.none() | st.booleans() | st.floats() | st.text(max_size=140) | st.binary()
_VALUES = st.recursive(_SCALARS, lambda inner: st.lists(inner, max_size=40), max_leaves=6)


def _places(fields):
    for index, field in enumerate(fields):
        yield fields, index
        if isinstance(field, list):
            yield from _places(field)


@st.composite
def damaged_fields(draw, messages=MESSAGES):
    """Good msgpack, in which a field or two hold something else."""
    message = copy.deepcopy(draw(st.sampled_from(messages)))
    for _ in range(draw(st.integers(1, 2))):
        fields, index = draw(st.sampled_from(list(_places(message))[1:]))
        alike = {int: _EDGES, float: st.floats()}.get(type(fields[index]), _VALUES)
        fields[index] = draw(alike | _VALUES)
    return message


@st.composite
def damaged_bytes(draw):
    packet = bytearray(msgpack.packb(draw(st.sampled_from(MESSAGES))))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(packet)))
        packet[start : start + draw(st.integers(0, 3))] = draw(st.binary(max_size=5))
    return bytes(packet)
