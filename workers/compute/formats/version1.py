"""Reads the steps of an image of version 1, whose weights were laid out for BLAS.

That version had activations and residuals inside its products, weights in panels or transformed
for Winograd's method, and the operator ``Requantise``. Each becomes plain nodes again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.emitter import Emitter
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.activations import Clamp
from trilane.workers.compute.ops.arithmetic.elementwise import Add, CopySign, Round
from trilane.workers.compute.ops.base import operator_from
from trilane.workers.compute.shapes import OperandError

_PRODUCTS = "Conv", "WinogradConv", "RowWinogradConv", "Linear"
_POINTS = (1, -1, 0, 2, -0.5, -2, 0.5)
"""Where Winograd's transforms evaluated the filters, besides infinity."""

_Size = Annotated[int, msgspec.Meta(ge=1)]


class _Panels(msgspec.Struct):
    """How weights were packed: a (K, N) matrix as (K / depth, N / width, depth, width)."""

    depth: _Size
    width: _Size


class _Requantise(msgspec.Struct):
    """The operator that moves a number away from ``origin`` by ``nudge``, rounds and clamps."""

    low: float
    high: float
    nudge: tuple[float, ...] = ()
    origin: float = 0.0


def emit_step(
    emitter: Emitter, attributes: dict[str, Any], inputs: Sequence[Value | None]
) -> Sequence[Value]:
    """Emit the nodes for one step of version 1, and return their results."""
    if attributes["type"] == "Requantise":
        return [_requantise(emitter, msgspec.convert(attributes, _Requantise), *inputs)]
    if attributes["type"] not in _PRODUCTS:
        return emitter.emit_exactly(operator_from(attributes), inputs)
    (x, weights, bias, *residual), plain = inputs, dict(attributes)
    activation, panels, block = (
        plain.pop(name, None) for name in ("activation", "panels", "block")
    )
    plain.pop("exact", None)
    if panels:
        weights = constant(_out_of_panels(_stored(weights), msgspec.convert(panels, _Panels)))
    if "Winograd" in plain["type"]:
        weights = constant(_untransformed(_stored(weights), block, plain), np.float32)
        plain["type"] = "Conv"
    y = emitter.emit(operator_from(plain), x, weights, bias)
    if any(residual):
        y = emitter.emit(Add(), y, *residual)
    return emit_step(emitter, activation, [y]) if activation else [y]


def _stored(weights: Value | None) -> Array:
    if not weights or weights.array is None:
        raise OperandError("lacks its constant weights")
    return weights.array


def _requantise(emitter: Emitter, op: _Requantise, x: Value | None) -> Value:
    if x and op.nudge:
        nudge = constant(np.squeeze(op.nudge), np.float32)
        x = emitter.emit(Add(), x, emitter.emit(CopySign(), nudge, emitter.plus(x, -op.origin)))
    return emitter.emit(Clamp(op.low, op.high), emitter.emit(Round(), x))


def _out_of_panels(weights: Array, panels: _Panels) -> Array:
    blocks = weights.reshape(-1, weights.shape[-1] // panels.width, panels.depth, panels.width)
    return blocks.swapaxes(1, 2).reshape(weights.shape)


def _untransformed(weights: Array, block: int, attributes: dict[str, Any]) -> Array:
    """Recover the filters from their Winograd transform.

    The transform has more rows than taps, so least squares undoes it, to within rounding.
    """
    inverse = np.linalg.pinv(_transform(len(weights), len(weights) - block + 1))
    rows = np.tensordot(inverse, weights, 1)
    if attributes["type"] == "WinogradConv":
        return np.tensordot(inverse, rows, (1, 1)).swapaxes(0, 1)
    # It was transformed down the image only, with each phase of the stride as further channels.
    return rows.reshape(-1, *weights.shape[2:])[: attributes["kernel_shape"][0]]


def _transform(side: int, taps: int) -> Array:
    points = np.array(_POINTS[: side - 1], np.float64)
    denominators = (points[:, None] - points + np.eye(len(points))).prod(axis=1, keepdims=True)
    return np.vstack([np.vander(points, taps, increasing=True) / denominators, np.eye(taps)[-1]])
