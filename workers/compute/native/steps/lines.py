"""Steps along the lines of a tensor: reductions, softmax and normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.table import Table, bits_of

_WIDEST_SPAN = 64


class _AlongLines(Native, kw_only=True):
    """A step that treats the axes from ``first`` up to, but without, ``last`` as one line."""

    first: int
    last: int
    kernel: int
    cost: int
    """Roughly how many instructions the kernel takes for each vector."""

    def sizes(self, x: Array) -> list[int]:
        """See a tensor as (outer, size, inner), with its lines along the middle axis."""
        parts = x.shape[: self.first], x.shape[self.first : self.last], x.shape[self.last :]
        return list(map(math.prod, parts))

    def sweep(
        self, table: Table, kernel: int, arguments: Arguments, sizes: Sequence[int], itemsize: int
    ) -> None:
        """Call a kernel for all the lines, given where the first is and the steps to the next."""
        (outer, size, inner), each = sizes, self.cost + self.formula.cost
        with table.shared(outer * (size + 16) * inner * each // 8) as limit:
            most = 4 * limit // ((size + 16) * each)
            if "terms" in table.library.kernels[kernel][1]:
                arguments = dict(arguments, terms=table.private(FLOAT, size * inner))
            widest = max(most // _WIDEST_SPAN, 1) * _WIDEST_SPAN
            for start, count in table.blocks(outer, max(most // inner, 1)):
                for column, columns in table.blocks(inner, widest):
                    moved = dict(
                        arguments,
                        x=arguments["x"] + (start * arguments["x_step"] + column) * itemsize,
                        origin=arguments["origin"] + start * arguments["out_step"] + column,
                    )
                    cycles = count * (size + 16) * columns * each // 8
                    table.call(
                        kernel,
                        cycles,
                        **moved,
                        outer=count,
                        size=size,
                        inner=inner,
                        columns=columns,
                    )


@register
class Rescaling(_AlongLines, kw_only=True):
    """The step of softmax and normalisation, which give a result for each element."""

    def schedule(
        self, table: Table, epilogue: Arguments, out: Array, x: Array, *others: Any
    ) -> None:
        _, size, inner = sizes = self.sizes(x)
        arguments = dict(
            epilogue,
            x=address_of(x),
            x_step=size * inner,
            origin=0,
            out_step=size * inner,
            epsilon=bits_of(getattr(self.head, "epsilon", 0), FLOAT),
        )
        self.sweep(table, self.kernel, arguments, sizes, x.itemsize)


@register
class Reducing(_AlongLines, kw_only=True):
    """The step of a reduction or a search, which gives one result for each line."""

    averages: bool = False
    zero_if_empty: bool = False
    piece: int = 0
    piecewise: int = 0
    """The kernel that first reduces pieces of the length ``piece``, if lines can be longer."""

    def schedule(self, table: Table, epilogue: Arguments, out: Array, x: Array, *_: Any) -> None:
        outer, size, inner = self.sizes(x)
        divisor = (size or int(self.zero_if_empty)) if self.averages else 1
        while self.piece and size > self.piece:
            whole, rest = divmod(size, self.piece)
            partial = table.scratch(FLOAT, outer, whole + bool(rest), inner)
            for line in table.loop(outer):
                for first, count, length in ((0, whole, self.piece), (whole, bool(rest), rest)):
                    arguments = {
                        "x": address_of(x) + (line * size + first * self.piece) * inner * 4,
                        "out": address_of(partial),
                        "origin": (line * partial.shape[1] + first) * inner,
                    }
                    arguments |= {"x_step": self.piece * inner, "out_step": inner, "divisor": 1}
                    self.sweep(table, self.piecewise, arguments, (count, length, inner), 4)
            x, size = partial, partial.shape[1]
        arguments = epilogue | {"x": address_of(x), "origin": 0, "divisor": divisor}
        arguments |= {"x_step": size * inner, "out_step": inner}
        self.sweep(table, self.kernel, arguments, (outer, size, inner), x.itemsize)
