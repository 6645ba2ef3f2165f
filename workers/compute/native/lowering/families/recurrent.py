"""Builds the steps for recurrent layers."""

from __future__ import annotations

import msgspec
import numpy as np

from trilane.workers.compute.ir.graph import Node
from trilane.workers.compute.native.kernels import recurrent
from trilane.workers.compute.native.kernels.formula import PLAIN, Formula, Input, Term
from trilane.workers.compute.native.kernels.terms import FUNCTIONS
from trilane.workers.compute.native.lowering.families.integers import integer_product
from trilane.workers.compute.native.lowering.registry import (
    StepDraft,
    StepSpec,
    is_constant,
    is_float,
    lowers,
)
from trilane.workers.compute.native.lowering.tiling.tiles import choose_tile, tile_product
from trilane.workers.compute.native.lowering.tiling.weights import has_constant_weights, pack_panels
from trilane.workers.compute.native.steps.base import FLOAT
from trilane.workers.compute.native.steps.recurrent import QuantisedRecurrence, Recurrence
from trilane.workers.compute.ops.arithmetic.elementwise import Cast, Mul
from trilane.workers.compute.ops.layers.recurrent import (
    GruLayer,
    LstmLayer,
    QuantisedLstmLayer,
    Recurrent,
    RnnLayer,
)

_DEQUANTISE = Formula(
    (
        Input("head", np.dtype(np.int32), "head"),
        Input("scale", FLOAT, "scalar"),
        Input("scales", FLOAT, "column"),
    ),
    (
        Term(FUNCTIONS[Cast], (0,), ("float32",)),
        Term(FUNCTIONS[Mul], (1, 2)),
        Term(FUNCTIONS[Mul], (3, 4)),
    ),
    FLOAT,
)
"""Scales the integer product of a state and its weights."""


def _is_plain(node: Node) -> bool:
    projects = isinstance(node.op, LstmLayer) and node.inputs[-2]
    return is_float(node) and has_constant_weights(node) and not projects


def _encoded(op: Recurrent) -> bytes:
    """Encode an operator for its kernels, which are the same in both directions."""
    return msgspec.msgpack.encode(msgspec.structs.replace(op, reverse=False))


def _advance(draft: StepDraft, op: Recurrent) -> int:
    lengths, extra = draft.inputs[2], any(draft.inputs[3 + op.states :][:1])
    units, dtype = draft.extent("units", draft.shape(1)[0]), lengths.dtype if lengths else None
    return draft.number(recurrent.advance(_encoded(op), units, dtype, extra))


@lowers([RnnLayer, GruLayer, LstmLayer], _is_plain)
def _recurrence(draft: StepDraft) -> StepSpec:
    op, weights = draft.op, draft.array(1)
    units = len(weights)
    chosen = tile_product(draft, choose_tile(draft.target, units, units), units, PLAIN)
    matrices = weights.reshape(units, op.gates, units).swapaxes(0, 1)
    draft.pack(1, ("gates", op.gates), lambda: pack_panels(matrices, chosen.width))
    fields = {"product": chosen, "advance": _advance(draft, op)}
    if isinstance(op, GruLayer) and not op.linear_before_reset:
        fields["reset"] = draft.number(recurrent.reset(_encoded(op), draft.extent("units", units)))
    return StepSpec(Recurrence, fields)


@lowers(
    [QuantisedLstmLayer], lambda node: has_constant_weights(node) and is_constant(node.inputs[-1])
)
def _quantised_recurrence(draft: StepDraft) -> StepSpec:
    fields = integer_product(draft, np.dtype(np.uint8), draft.array(-1), _DEQUANTISE)
    fields["quantise"] = draft.number(recurrent.quantise_state(draft.extent("size", None)))
    fields["advance"] = _advance(draft, LstmLayer(**msgspec.structs.asdict(draft.op)))
    return StepSpec(QuantisedRecurrence, fields)
