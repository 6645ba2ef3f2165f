"""Resizing, one axis at a time: each result is a weighted sum of a few neighbours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.tensors import Array
from trilane.workers.compute import shapes
from trilane.workers.compute.ops.base import (
    ALL_TYPES,
    FLOATS,
    SINGLE,
    WIDE_FLOATS,
    Operand,
    Operator,
    register,
    sizes,
)
from trilane.workers.compute.shapes import OperandError, TensorMeta, Unknown
from trilane.workers.compute.workspace import DType, Workspace


class _Stretch(NamedTuple):
    """The sizes of one axis, which goes from ``size`` to ``length``.

    ``exact`` is ``size`` times the scale, before it is rounded to ``length``.
    """

    size: int
    length: int
    exact: float
    scale: float | None
    """The scale, unless only the length was given."""


class AxisResize(NamedTuple):
    """How to resize one axis. The neighbours' indices and their weights are (tap, result)."""

    axis: int
    neighbours: Array
    weights: Array
    outside: Array
    """Which results lie beyond the input."""


@register
class Resize(Operator):
    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ] = "half_pixel"
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"] = (
        "round_prefer_floor"
    )
    """How to round a place. ``simple`` rounds up on an axis that shrinks, and otherwise down."""
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch"
    antialias: Literal[0, 1] = 0
    exclude_outside: Literal[0, 1] = 0
    cubic_coeff_a: float = -0.75
    extrapolation_value: float = 0.0
    axes: tuple[int, ...] = ()
    in_float32: bool = False
    """Whether to find places in float32 as TFLite does, where they may just miss a whole number."""
    as_onnxruntime: bool = False
    """Whether to find places as onnxruntime does: in float32, and only where the scale is not 1."""

    operands = (
        Operand("x"),
        Operand("roi", FLOATS, optional=True),
        Operand("scales", SINGLE, optional=True, decides_shape=True),
        sizes("sizes", optional=True),
    )
    types = ALL_TYPES - (FLOATS - WIDE_FLOATS)
    foldable = False

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def resized_axes(self, rank: int) -> tuple[int, ...]:
        return shapes.resolve_axes(self.axes or range(rank), rank)

    def dtype(self, shared: DType) -> DType:
        if shared.kind != "f" and (self.mode != "nearest" or self.crops):
            raise NotSupportedError(f"interpolation of {shared}")
        return shared

    def shape(
        self, x: TensorMeta, roi: TensorMeta | None, *targets: TensorMeta | None
    ) -> shapes.Shape:
        axes, result = self.resized_axes(x.rank), list(x.shape)
        if self.crops:
            shapes.check_same(roi.shape if roi else (), (2 * len(axes),), "region")
        for axis, (_, length, *_) in zip(axes, self._stretches(x.shape, *targets), strict=True):
            if x.shape[axis] == 0 and isinstance(length, int) and length:
                raise OperandError(f"cannot stretch the empty axis {axis} of shape {x.shape}")
            result[axis] = length
        return tuple(result)

    def _stretches(
        self, shape: shapes.Shape, scales: TensorMeta | None, wanted: TensorMeta | None
    ) -> list[Any]:
        """Return the fields of a ``_Stretch`` for each axis. Some may be unknown when compiling."""
        have: list[Any] = [shape[axis] for axis in self.resized_axes(len(shape))]
        given = [operand for operand in (scales, wanted) if operand and operand.shape != (0,)]
        if len(given) != 1:
            if not all(shapes.is_static(operand.shape) for operand in given):
                return [(size, Unknown(), None) for size in have]
            raise OperandError("needs either scales or sizes")
        shapes.check_same(given[0].shape, (len(have),), "list of scales or sizes")
        if given[0].data is None:
            return [(size, Unknown(), None) for size in have]
        numbers: list[Any] = given[0].data.tolist()
        if given[0] is scales:
            return list(map(_scaled, have, numbers))
        if self.keep_aspect_ratio_policy == "stretch":
            return [
                (size, length, length, None) for size, length in zip(have, numbers, strict=True)
            ]
        if not shapes.is_static((*have, *numbers)):
            return [(size, Unknown(), None) for size in have]
        ratios: list[float] = [
            length / max(size, 1) for size, length in zip(have, numbers, strict=True)
        ]
        scale = min(ratios) if self.keep_aspect_ratio_policy == "not_larger" else max(ratios)
        return [(size, math.floor(size * scale + 0.5), size * scale, scale) for size in have]

    def moves(self, shape: Sequence[int], roi: Array | None, *targets: Any) -> list[AxisResize]:
        """List the axes that change, in the order in which it costs least to change them."""
        axes = self.resized_axes(len(shape))
        regions = roi.reshape(2, -1).T.tolist() if roi is not None and self.crops else None
        stretches = [
            _Stretch(*x) for x in self._stretches(tuple(shape), *map(TensorMeta.of, targets))
        ]
        if self.as_onnxruntime and all(x.size == x.length for x in stretches):
            return []
        moves, find = [], self._rounded_places if self.as_onnxruntime else self._places
        for index, stretch in enumerate(stretches):
            places = find(stretch, regions[index] if regions else (0, 1))
            if stretch.size != stretch.length or (places != np.arange(stretch.size)).any():
                outside = (places < 0) | (places > stretch.size - 1)
                neighbours, weights = self._taps(stretch, places)
                neighbours = neighbours.clip(0, stretch.size - 1)
                moves.append(AxisResize(axes[index], neighbours, weights, outside))
        # What shrinks goes first. Of the rest the outer axes go last, since they copy long runs.
        return sorted(moves, key=lambda move: (len(move.outside) > shape[move.axis], -move.axis))

    def run(self, work: Workspace, out: Array, x: Array, roi: Array | None, *targets: Any) -> None:
        moves = self.moves(x.shape, roi, *targets)
        for axis, neighbours, weights, _ in moves:
            work.checkpoint()
            if self.mode == "nearest":
                x = x.take(neighbours[0], axis)
                continue
            weights = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
            terms = (x.take(row, axis) * w for row, w in zip(neighbours, weights, strict=True))
            x = sum(terms, next(terms))
        np.copyto(out, x)
        for move in moves if self.crops else ():
            np.moveaxis(out, move.axis, 0)[move.outside] = self.extrapolation_value

    def _places(self, stretch: _Stretch, region: Sequence[float]) -> Array:
        """Find where in the input each result lies. Dividing last keeps whole numbers exact."""
        (size, length, exact, _), index = stretch, np.arange(stretch.length, dtype=np.float64)
        mode = self.coordinate_transformation_mode
        if self.in_float32:
            corners = mode == "align_corners" and length > 1
            ratio = np.float32(size - corners) / np.float32(length - corners)
            return (index + (mode == "tf_half_pixel_for_nn") / 2).astype(np.float32) * ratio
        match mode:
            case "asymmetric":
                return index * size / exact
            case "tf_half_pixel_for_nn":
                return (index + 0.5) * size / exact
            case "align_corners":
                return index * (size - 1) / max(length - 1, 1)
            case "tf_crop_and_resize":
                shares = index / (length - 1) if length > 1 else index + 0.5
                return (region[0] + shares * (region[1] - region[0])) * (size - 1)
            case "pytorch_half_pixel" if length == 1:
                return index
            case "half_pixel_symmetric":
                return (index + 0.5) * size / exact - 0.5 + size / 2 * (1 - length / exact)
        return (index + 0.5) * size / exact - 0.5

    def _rounded_places(self, stretch: _Stretch, region: Sequence[float]) -> Array:
        """Find the places with onnxruntime's roundings, which decide what pixel is the nearest."""
        size, length, start, end = np.array([stretch.size, stretch.length, *region], np.float32)
        scale, index = np.float32(stretch.scale or length / size), np.arange(length, dtype="f4")
        if scale == 1 or (self.antialias and size == length):
            return index.astype(float)
        match self.coordinate_transformation_mode:
            case "asymmetric":
                places = index / scale
            case "tf_half_pixel_for_nn":
                places = (index + 0.5) / scale
            case "align_corners":
                places = index * (size - 1) / max(length - 1, 1)
            case "tf_crop_and_resize" if length > 1:
                places = start * (size - 1) + index * (end - start) * (size - 1) / (length - 1)
            case "tf_crop_and_resize":
                places = index + (start + end) / 2 * (size - 1)
            case "pytorch_half_pixel" if length == 1:
                places = index
            case "half_pixel_symmetric":
                offset = size / 2 * (1 - length / (scale * size))
                places = (offset + (index.astype(float) + 0.5) / scale - 0.5).astype("f4")
            case _:
                places = (index + 0.5) / scale - 0.5
        return np.asarray(places, float)

    def _taps(self, stretch: _Stretch, places: Array) -> tuple[Array, Array]:
        """Return the indices and weights of each result's neighbours, as (tap, result).

        When an axis shrinks, antialiasing widens the filter.
        """
        if self.mode == "nearest":
            simple = np.ceil if stretch.exact < stretch.size else np.floor
            if self.as_onnxruntime:  # It takes a place that is so near a half to be that half.
                places = np.where(abs(places % 1 - 0.5) < 1e-6, np.floor(places) + 0.5, places)
            nearest = _NEAREST.get(self.nearest_mode, simple)(places[None])
            return nearest.astype(np.intp), np.ones_like(places[None])
        narrowing = min(stretch.exact / stretch.size, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / narrowing)
        neighbours = np.floor(places).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
        gap, a = np.abs(neighbours - places) * narrowing, self.cubic_coeff_a
        if self.mode == "linear":
            weights = (1 - gap).clip(0)
        else:
            near, far = ((a + 2) * gap - (a + 3)) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2
            weights = np.select([gap <= 1, gap < 2], [near, far])
        if self.exclude_outside:
            weights[(neighbours < 0) | (neighbours >= stretch.size)] = 0
        return neighbours, weights / weights.sum(axis=0)


_NEAREST: dict[str, Any] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _scaled(size: Any, scale: float) -> tuple[Any, ...]:
    """Scale one axis. The product is in float32, where 10 times 0.7 is 7 and not just under."""
    if not 0 < scale < 2**31:
        raise OperandError(f"cannot resize by a scale of {scale}")
    if isinstance(size, Unknown):
        return size, size if scale == 1 else Unknown(), None, scale
    exact = size if scale == 1 else float(np.float32(size) * np.float32(scale))
    return size, math.floor(exact), exact, scale
