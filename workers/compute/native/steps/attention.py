"""Attention, its cache, and rotary embeddings.

Scores are made and used for a few queries of one head at a time, while they are in the cache.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.copies import dense_copy
from trilane.workers.compute.native.steps.products import Product
from trilane.workers.compute.native.steps.strides import coalesced, offset, spread, staggered
from trilane.workers.compute.native.table import TASK_CYCLES, Table, bits_of, even_size

FEW_QUERIES = 2
"""For up to this many queries, packing the keys and values would cost more than it saves."""


def _at(x: Array, *place: int) -> int:
    return address_of(x) + offset(place, x.strides)


@register
class Attention(Native, kw_only=True):
    """The step of ``FusedAttention``.

    ``scoring`` multiplies queries by keys, the kernel ``attend`` turns the scores into weights, and
    ``blending`` multiplies those by the values.
    """

    scoring: Product
    attend: int
    blending: Product
    transposers: dict[int, int]
    in_place: tuple[int, int] | None = None
    """The kernels that score and blend for one query, on keys and values that are not packed."""

    def schedule(
        self,
        table: Table,
        epilogue: Arguments,
        out: Array,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None,
    ) -> None:
        k, v = self.head.by_head(k, v)
        (batch, queries, heads, width), keys, depth = out.shape, v.shape[2], q.shape[3]
        q = spread(q, (batch, queries, heads, depth)).swapaxes(1, 2)
        k = spread(k, (*k.shape[:2], keys, depth))
        in_place = self.in_place if queries <= FEW_QUERIES else None
        if in_place:
            tile, each = 1, (keys + 8) * (depth + width + 64) // 8
        else:
            with table.shared((k.nbytes + v.nbytes) // 2):
                k = self.scoring.pack(table, k.swapaxes(2, 3), self.transposers)
                v = self.blending.pack(table, v)
            tile = self.scoring.rows
            each = self.scoring.cycles(tile, depth, keys) + self.blending.cycles(tile, keys, width)
            each = each // tile + 2 * (keys + 32)
        groups = max(k.shape[1], v.shape[1])
        k, v = (spread(x, (batch, groups, *x.shape[2:])) for x in (k, v))
        if mask is not None:
            if mask.shape[-1:] != (keys,):
                mask = dense_copy(table, spread(mask, (*mask.shape[:-1], keys)))
            mask = spread(mask, (batch, heads, queries, keys))
        step = staggered(4 * keys) // 4

        def attend(item: int, group: int, head: int, row: int, rows: int, scores: int) -> None:
            asking, keyed, valued = (
                _at(q, item, head, row),
                _at(k, item, group),
                _at(v, item, group),
            )
            if in_place:
                _score(table, in_place[0], asking, keyed, k, scores)
            else:
                shape = rows, depth, keys
                self.scoring.multiply(
                    table, asking, shape, q.strides[2], keyed, 0, out=scores, out_step=step
                )
            table.call(
                self.attend,
                2 * rows * (keys + 32),
                x=scores,
                x_step=step,
                outer=rows,
                size=keys,
                scale=bits_of(self.head.scale, FLOAT),
                mask=0 if mask is None else _at(mask, item, head, row),
                mask_step=0 if mask is None else mask.strides[2] // 4,
            )
            origin = ((item * queries + row) * heads + head) * width
            if in_place:
                _blend(table, in_place[1], scores, valued, v, dict(epilogue, origin=origin))
            else:
                shape, result = (rows, keys, width), dict(epilogue, out_step=heads * width)
                self.blending.multiply(table, scores, shape, 4 * step, valued, origin, **result)

        # If even a few queries would be too long a task, the threads share each product instead.
        is_short, whole = 2 * tile * each <= TASK_CYCLES, batch * heads * queries * each
        with table.shared(whole) if is_short else contextlib.nullcontext(0) as limit:
            most = self.scoring.block_rows(4 * step, keys, 0)
            most = min(most, max(limit // each, 2 * tile)) if is_short else most
            most = 1 if in_place else even_size(queries, most, tile)
            scores, members = table.private(FLOAT, most, step), heads // groups
            for (item, group, member), _ in table.tiles((batch, groups, members), 1):
                for row, rows in table.blocks(queries, most):
                    with table.task():
                        attend(item, group, group * members + member, row, rows, scores)


def _score(table: Table, kernel: int, query: int, first_key: int, k: Array, scores: int) -> None:
    """Record the products of one query with a head's keys."""
    *_, keys, depth = k.shape
    each, step = depth // 8 + 8, k.strides[2]
    for key, count in table.blocks(keys, max(TASK_CYCLES // each, 1)):
        lines = {"x": first_key + key * step, "x_step": step // 4, "outer": count, "size": depth}
        table.call(kernel, count * each, **lines, query=query, out=scores, origin=key, out_step=1)


def _blend(
    table: Table, kernel: int, weights: int, values: int, v: Array, result: Arguments
) -> None:
    """Record the weighted sum of a head's values."""
    *_, keys, width = v.shape
    lines = {"x": values, "x_step": 0, "outer": 1, "size": keys, "inner": v.strides[2] // 4}
    cycles = keys * (width // 8 + 2)
    table.call(kernel, cycles, **lines, **result, width=width, weights=weights, out_step=0)


@register
class Caching(Native, kw_only=True):
    """The step of ``ExtendCache``."""

    kernel: int

    checks = True
    steering = (2,)

    def schedule(
        self,
        table: Table,
        epilogue: Arguments,
        out: Array,
        new: Array,
        past: Array | None,
        kept: Array,
        length: Array,
    ) -> None:
        (batch, heads, positions, depth), count = out.shape, new.shape[2]
        past = new[:, :, :0] if past is None else past
        sizes = {"depth": depth, "count": count, "most": min(past.shape[2], positions - count)}
        with table.shared(out.nbytes // 2) as limit:
            for (item, head), _ in table.tiles((batch, heads), 1):
                for first, rows in table.blocks(positions, max(limit // (4 * depth), 1)):
                    table.call(
                        self.kernel,
                        2 * rows * depth,
                        out=_at(out, item, head),
                        new=_at(new, item, head),
                        past=_at(past, item, head),
                        kept=_at(kept, item),
                        first=first,
                        rows=rows,
                        **sizes,
                    )

    def explain(self, out: Array, new: Array, past: Array | None, kept: Array, _: Array) -> None:
        self.head.check(out, new, past, kept)


@register
class Rotation(Native, kw_only=True):
    """The step of ``Rotate``."""

    kernel: int

    def schedule(self, table: Table, epilogue: Arguments, out: Array, *operands: Any) -> None:
        names, (*outer, features) = ("out", "x", "cos", "sin"), out.shape
        tensors = [out, *(spread(x, out.shape) for x in operands)]
        axes = coalesced(outer, *(x.strides[:-1] for x in tensors)) or [[1, 0, 0, 0, 0]]
        shape, *strides = zip(*axes, strict=True)
        columns, each = features // (2 - self.head.interleaved), features // 2 + 8
        with table.shared(math.prod(shape) * each) as limit:
            for starts, _ in table.tiles(shape[:-1], 1):
                for row, rows in table.blocks(shape[-1], max(limit // each, 1)):
                    arguments = {"rows": rows, "columns": columns}
                    for name, x, steps in zip(names, tensors, strides, strict=True):
                        arguments[name] = address_of(x) + offset([*starts, row], steps)
                        arguments[f"{name}_step"] = steps[-1] // 4
                    table.call(self.kernel, rows * each, **arguments)
