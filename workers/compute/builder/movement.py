"""Operators that move, pick or look up elements. A quantised tensor keeps its quant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, overload

import numpy as np

from trilane.workers.compute.builder.lowering import (
    Activation,
    Form,
    QuantOption,
    make,
    stored,
    tensor,
)
from trilane.workers.compute.builder.recorder import OperatorFamily
from trilane.workers.compute.builder.registry import operator
from trilane.workers.compute.builder.tensor import Indices, IrTensor, Operand, Tensor
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import constant
from trilane.workers.compute.ops.arithmetic import logic
from trilane.workers.compute.ops.arithmetic.sequences import LshBits, NGram
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.ops.structure import movement
from trilane.workers.compute.ops.structure.indexing import FindKeys, Gather, Lookup
from trilane.workers.compute.ops.structure.padding import Pad
from trilane.workers.compute.ops.structure.views import Reshape, Squeeze, Unsqueeze
from trilane.workers.compute.shapes import OperandError, check_same

_PAD_MODES = {"constant": "constant", "mirror_reflect": "reflect", "mirror_symmetric": "symmetric"}


class MovementOperators(OperatorFamily):
    """The methods of ``Graph`` that move, pick or look up elements."""

    @operator(10)
    def reshape(self, x: Operand, shape: Indices) -> Tensor:
        """The same elements in another shape, of which one size may be -1."""
        return self._lower.moved(Reshape(allowzero=1), x, stored(shape))

    @operator(133)
    def squeeze(self, x: Operand, axes: Indices | None = None) -> Tensor:
        """x without these axes of size 1, or by default without all such axes."""
        return self._lower.moved(Squeeze(), x, None if axes is None else stored(axes))

    @operator(134)
    def expand_dims(self, x: Operand, axes: Indices) -> Tensor:
        """x with new axes of size 1 at these places."""
        return self._lower.moved(Unsqueeze(), x, stored(axes))

    @operator(135)
    def transpose(self, x: Operand, order: tuple[int, ...]) -> Tensor:
        """x with its axes in this order."""
        return self._lower.moved(movement.Transpose(order), x)

    @operator(136)
    def shape(self, x: Operand) -> Tensor:
        """The sizes of the axes, as int64."""
        return IrTensor(self._lower.emit(movement.Shape(), stored(x)))

    @operator(1)
    def concatenation(
        self,
        tensors: Sequence[Operand],
        axis: int,
        *,
        activation: Activation = None,
        quant: QuantOption = None,
    ) -> Tensor:
        """The tensors, joined along an axis."""
        if not tensors:
            raise OperandError("needs at least one tensor")
        lower, form = self._lower, Form.keeping(tensors[0], quant)
        op = movement.Concat(axis)
        if activation:  # The activation must see the values before they are rounded and clamped.
            y = lower.emit(op, *(lower.real(x, form.unit, form) for x in tensors))
            return lower.finish(y, form, activation)
        parts = [lower.requantised(x, form) for x in tensors]
        return lower.with_quant(lower.emit(op, *parts), form.quant)

    @operator(11)
    def split(self, x: Operand, parts: int | tuple[int, ...], axis: int = 0) -> tuple[Tensor, ...]:
        """x, cut along an axis into this many equal parts, or into parts of these sizes."""
        lower, count = self._lower, parts if isinstance(parts, int) else len(parts)
        op = make(movement.Split, num_outputs=count, axis=axis, equal=isinstance(parts, int))
        return tuple(lower.moved_all(op, x, None if isinstance(parts, int) else ints(parts)))

    @operator(137)
    def slice(
        self,
        x: Operand,
        starts: Indices,
        ends: Indices,
        *,
        axes: Indices | None = None,
        steps: Indices | None = None,
    ) -> Tensor:
        """x[start:end:step] on these axes, by default the first ones."""
        lists = (None if given is None else stored(given) for given in (starts, ends, axes, steps))
        return self._lower.moved(movement.Slice(), x, *lists)

    @operator(138)
    def tile(self, x: Operand, repeats: Indices) -> Tensor:
        """x, repeated this many times along each axis."""
        return self._lower.moved(movement.Tile(), x, stored(repeats))

    @operator(139)
    def broadcast_to(self, x: Operand, shape: Indices) -> Tensor:
        """x, broadcast as if with a tensor of this shape."""
        return self._lower.moved(movement.Expand(), x, stored(shape))

    @operator(140)
    def pad(
        self,
        x: Operand,
        amounts: Indices,
        *,
        padding: Literal["constant", "mirror_reflect", "mirror_symmetric"] = "constant",
        value: Operand | None = None,
    ) -> Tensor:
        """x with (before, after) more elements on each axis.

        They are ``value`` or 0, or else a mirror image, which repeats the edge if it is symmetric.
        """
        lower, form, pairs = self._lower, Form.keeping(x), stored(amounts)
        check_same(pairs.shape or (), (rank_of(stored(x)), 2), "list of amounts")
        if value is not None and padding != "constant":
            raise OperandError(f"takes no value with {padding}")
        filling = constant(form.quant.zero_point, form.dtype) if form.quant else None
        if value is not None:
            filling = lower.requantised(value, form)
        flat = lower.reshape(lower.transpose(pairs, 1, 0), -1)
        op = make(Pad, mode=_PAD_MODES[padding])
        return lower.moved(op, x, flat, filling)

    @operator(25)
    def gather(self, x: Operand, indices: Indices, axis: int = 0) -> Tensor:
        """The entries at these places on an axis. A negative index counts from the end."""
        return self._lower.moved(Gather(axis), x, stored(indices))

    @overload
    def lookup(self, ids: Indices, table: Operand) -> Tensor: ...
    @overload
    def lookup(self, ids: Indices, table: Operand, *, keys: Indices) -> tuple[Tensor, Tensor]: ...
    @operator(32)
    def lookup(
        self, ids: Indices, table: Operand, *, keys: Indices | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rows of a table, chosen by their numbers or by their keys.

        ``keys`` has one key for each row, in ascending order. With it the result is (rows, hits),
        where a miss gives stored zeros and a uint8 hit of 0.
        """
        lower = self._lower
        if keys is None:
            return lower.moved(Lookup(), table, stored(ids))
        rank = rank_of(stored(table))
        check_same(stored(keys).shape or (), stored(table).meta.shape[:1], "list of keys")
        wanted = lower.cast(stored(ids), np.promote_types(stored(ids).dtype, stored(keys).dtype))
        places, hits = lower.emit_all(FindKeys(), [wanted, lower.cast(stored(keys), wanted.dtype)])
        rows = stored(lower.moved(Lookup(), table, places))
        found = lower.unsqueeze(hits, *range(1 - rank, 0))
        rows = lower.emit(logic.Where(), found, rows, constant(0, rows.dtype))
        return lower.with_quant(rows, tensor(table).quant), IrTensor(lower.cast(hits, np.uint8))

    @operator(31)
    def n_gram(self, tokens: Indices, n: int, *, skip: int = 0) -> Tensor:
        """Every n consecutive token ids, with ``skip`` left out between neighbours.

        The shape (..., tokens) becomes (..., windows, n).
        """
        return IrTensor(self._lower.emit(make(NGram, n=n, skip=skip), stored(tokens)))

    @operator(27)
    def lsh_projection(
        self, x: Indices, seeds: Operand, weights: Operand | None = None, *, sparse: bool = False
    ) -> Tensor:
        """A bit for each of the (hashes, bits) seeds, from the FarmHash of each row of x.

        ``sparse`` packs each hash's bits into one int32, the first highest.
        """
        lower, shape = self._lower, tensor(seeds).shape
        if shape is None or len(shape) != 2 or not shape[1] or shape[1] > 32:
            raise OperandError(f"needs seeds of shape (hashes, 1 to 32 bits), got {shape}")
        factors = (
            None if given is None else lower.cast(lower.real(given), np.float32)
            for given in (seeds, weights)
        )
        bits = lower.emit(LshBits(), stored(x), *factors)
        if not sparse:
            return IrTensor(lower.reshape(bits, -1))
        places = constant((1 << np.arange(shape[1])[::-1]).astype(np.int32))
        return IrTensor(lower.emit(MatMul(), bits, places))
