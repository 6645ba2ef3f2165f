"""Attention. Scores are made and used for a few queries of one head at a time, in the cache."""

from __future__ import annotations

import contextlib

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import FLOAT, Arguments, Native, register
from trilane.workers.compute.native.steps.copies import dense_copy
from trilane.workers.compute.native.steps.products import Product
from trilane.workers.compute.native.steps.strides import offset, spread, staggered
from trilane.workers.compute.native.table import TASK_CYCLES, Table, bits_of, even_size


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
        k = spread(k, (*k.shape[:2], keys, depth)).swapaxes(2, 3)
        with table.shared((k.nbytes + v.nbytes) // 2):
            k = self.scoring.pack(table, k, self.transposers)
            v = self.blending.pack(table, v)
        groups = max(k.shape[1], v.shape[1])
        k, v = (spread(x, (batch, groups, *x.shape[2:])) for x in (k, v))
        if mask is not None:
            if mask.shape[-1:] != (keys,):
                mask = dense_copy(table, spread(mask, (*mask.shape[:-1], keys)))
            mask = spread(mask, (batch, heads, queries, keys))
        masks, mask_strides = (0, (0, 0, 0)) if mask is None else (address_of(mask), mask.strides)
        step = staggered(4 * keys) // 4
        tile, whole = self.scoring.rows, batch * heads * queries
        each = self.scoring.cycles(tile, depth, keys) + self.blending.cycles(tile, keys, width)
        each = each // tile + 2 * (keys + 32)

        def attend(item: int, group: int, head: int, row: int, rows: int, scores: int) -> None:
            keyed, valued = (address_of(x) + offset((item, group), x.strides) for x in (k, v))
            asking, shape = (
                address_of(q) + offset((item, head, row), q.strides),
                (rows, depth, keys),
            )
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
                mask=masks + offset((item, head, row), mask_strides),
                mask_step=mask_strides[2] // 4,
            )
            origin, shape = ((item * queries + row) * heads + head) * width, (rows, keys, width)
            self.blending.multiply(
                table, scores, shape, 4 * step, valued, origin, **epilogue, out_step=heads * width
            )

        # If even a few queries would be too long a task, the threads share each product instead.
        is_short = 2 * tile * each <= TASK_CYCLES
        with table.shared(whole * each) if is_short else contextlib.nullcontext(0) as limit:
            most = self.scoring.block_rows(4 * step, keys, 0)
            most = min(most, max(limit // each, 2 * tile)) if is_short else most
            most = even_size(queries, most, tile)
            scores = table.private(FLOAT, most, step)
            members = heads // groups
            for (item, group, member), _ in table.tiles((batch, groups, members), 1):
                for row, rows in table.blocks(queries, most):
                    with table.task():
                        attend(item, group, group * members + member, row, rows, scores)
