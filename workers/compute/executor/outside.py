"""Tensors that lie outside the arena, as a session's state does, and so move from run to run.

A plan knows each by a number, and records its calls on a *stand-in*: an array at an address that
no memory has. Each run writes the real addresses into the table, so a plan keeps no client's memory
mapped, and cannot use an address that is out of date.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import Native
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.ops.base import Copying, Operator
from trilane.workers.compute.ops.layers.attention import ExtendCache
from trilane.workers.compute.ops.structure.indexing import Gather, GatherElements, GatherND
from trilane.workers.compute.ops.structure.scattering import Scattering, TensorScatter
from trilane.workers.compute.shapes import Shape
from trilane.workers.compute.workspace import DType, Places, aligned_empty

_FIRST, _SPACING = 1 << 62, 1 << 41
"""Each stand-in has a range of addresses, and starts in the middle of it."""
_NOWHERE: Any = (ctypes.c_char * (_FIRST - 1)).from_address(_FIRST)
_BYTE = np.dtype(np.uint8)
_MOVERS = Copying | ExtendCache | Gather | GatherElements | GatherND | Scattering | TensorScatter


def stand_in(number: int, shape: Shape, dtype: DType) -> Array:
    """Make an array that has the shape and strides of a tensor, and must never be read."""
    return np.ndarray(shape, dtype, _NOWHERE, number * _SPACING + _SPACING // 2)  # type: ignore[arg-type]


def is_stand_in(array: Array | None) -> bool:
    return array is not None and array.base is _NOWHERE


def resolved(array: Array | None, memories: Sequence[Array]) -> Array | None:
    """Return the tensor that a stand-in stands for in this run, and any other array as it is."""
    if array is None or array.base is not _NOWHERE:
        return array
    return _view(memories[(address_of(array) - _FIRST) // _SPACING], array.shape, array.dtype)


def _view(memory: Array, shape: Shape, dtype: DType) -> Array:
    is_same = memory.shape == shape and memory.dtype == dtype
    return memory if is_same else np.ndarray(shape, dtype, memory)  # type: ignore[arg-type]


def tolerates_changes(op: Operator, position: int | None) -> bool:
    """Whether a step stays in bounds if a client changes this operand, or a result, in mid-run.

    That holds unless the elements decide an address. Of the numpy kernels, only those that just
    move elements are known not to.
    """
    if isinstance(op, Native):
        return position not in op.steering
    return isinstance(op, _MOVERS) and (position is None or op.operand(position).types is None)


class Outside(NamedTuple):
    """What a plan has outside the arena. The tensors are numbered in order, inputs first."""

    inputs: list[int]
    """The slots of those that the stage reads."""
    results: list[tuple[int, int]]
    """For each that the stage writes, the index of the model's output and its bytes."""
    outputs: list[tuple[int, int, Shape, DType]]
    """Those of the stage's outputs that view one: the position, its number, the shape and type."""
    pointers: Pointers | None

    def attach(self, slots: Mapping[int, Array], places: Places) -> list[Array]:
        """Point the table at this run's tensors, and return their memory.

        A result that has outgrown its place gets memory of its own.
        """
        memories = [slots[slot] for slot in self.inputs]
        for index, size in self.results:
            place = places[index][1]
            memories.append(place if size <= len(place) else aligned_empty((size,), _BYTE))
        if self.pointers:
            words, where, numbers, offsets = self.pointers
            words[where] = np.array(list(map(address_of, memories)))[numbers] + offsets
        return memories

    def complete(self, outputs: list[Array], memories: Sequence[Array]) -> list[Array]:
        """Return a plan's outputs, with those that lie in these memories filled in."""
        outputs = outputs.copy()
        for position, number, shape, dtype in self.outputs:
            outputs[position] = _view(memories[number], shape, dtype)
        return outputs


class Pointers(NamedTuple):
    """The words of a table that point into stand-ins: where they are, into which, and how far."""

    words: Array
    where: Array
    numbers: Array
    offsets: Array

    @classmethod
    def among(cls, table: Table | None, candidates: Iterable[Array]) -> Pointers | None:
        """Find them among these places in a table, at each of which is a tensor's address."""
        if not table or not (found := list(candidates)):
            return None
        words, where = np.frombuffer(table.words, np.int64), np.concatenate(found, axis=None)
        where = where[words[where] >= _FIRST]
        numbers, offsets = np.divmod(words[where] - _FIRST, _SPACING)
        return cls(words, where, numbers, offsets - _SPACING // 2)
