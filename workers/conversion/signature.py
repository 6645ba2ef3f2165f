"""What a model's tensors look like to a caller who gave ``input_info`` or ``output_info``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.client import ConversionSpec
from trilane.runtime.tensors import DTYPES, Quant, TensorSpec

GRANULE = 64
TILED = ("TRIV", "TRIV2")
"""Both have shape (N, C / GRANULE, H, W, GRANULE), with C padded by the zero point."""

_STORED_AS = {"qasymm8": "uint8", "qsymm16": "int16"}


class _RefusedError(Exception):
    """A conversion is impossible. ``apply_conversions`` adds which tensor it was."""


def apply_conversions(
    side: str, specs: Sequence[TensorSpec], conversions: Sequence[ConversionSpec]
) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """Return the specs that the caller will see, and the model's own.

    The model's own gain any ``model_layout`` that the caller gave. ``side`` is "input" or "output".
    """
    names, own, converted = [spec.name for spec in specs], list(specs), list(specs)
    for wanted in conversions:
        indices = [i for i, name in enumerate(names) if wanted.tensor in (None, i, name)]
        if wanted.tensor is not None and not indices:
            raise InvalidArgumentError(
                f"{side}_info has an entry for {wanted.tensor!r}, but the {side}s are {names}."
            )
        for index in indices:
            try:
                own[index] = _with_model_layout(specs[index], wanted)
                converted[index] = _with_layout(_with_type(own[index], wanted), wanted.layout)
            except _RefusedError as error:
                raise InvalidArgumentError(f"{side}_info for {names[index]!r}: {error}") from None
    return tuple(converted), tuple(own)


def channels_of(image: TensorSpec) -> int | None:
    assert image.shape and image.layout
    return image.shape[image.layout.index("C")]


def _with_model_layout(spec: TensorSpec, wanted: ConversionSpec) -> TensorSpec:
    """Add the layout that the caller says the model has, unless the model shows another."""
    if wanted.model_layout is None:
        return spec
    if spec.layout not in (None, wanted.model_layout):
        raise _RefusedError(f"the model has it as {spec.layout}, not {wanted.model_layout}.")
    return replace(spec, layout=wanted.model_layout)


def _with_layout(spec: TensorSpec, layout: str | None) -> TensorSpec:
    if layout is None or layout == spec.layout:
        return spec
    if layout == "RAW":
        sizes = [None] if spec.shape is None else list(spec.shape)
        if None in sizes:
            raise _RefusedError(f"flat data cannot tell the dynamic shape {spec.shape}.")
        return replace(spec, layout=layout, shape=(math.prod(size or 0 for size in sizes),))
    if spec.shape is None or len(spec.shape) != 4:
        raise _RefusedError(f"{layout} is for images of 4 axes, and it has shape {spec.shape}.")
    if spec.layout is None:
        raise _RefusedError(
            "the model does not show where its channels are. Add model_layout='NCHW' or 'NHWC'."
        )
    size = dict(zip(spec.layout, spec.shape, strict=True))
    if layout not in TILED:
        return replace(spec, layout=layout, shape=tuple(size[axis] for axis in layout))
    if size["C"] is None:
        raise _RefusedError(f"{layout} needs a fixed number of channels.")
    shape = size["N"], -(-size["C"] // GRANULE), size["H"], size["W"], GRANULE
    return replace(spec, layout=layout, shape=shape)


def _with_type(spec: TensorSpec, wanted: ConversionSpec) -> TensorSpec:
    name = _STORED_AS.get(wanted.dtype or "", wanted.dtype)
    if name is not None and name not in DTYPES:
        raise _RefusedError(f"there is no type {name!r}.")
    dtype = spec.dtype if name is None else DTYPES[name]
    quant = Quant(*wanted.quant) if wanted.quant else _implied_quant(spec, wanted, dtype)
    if dtype.kind == "b" and spec.dtype != dtype:
        raise _RefusedError(f"{spec.dtype} is not converted to bool.")
    if spec.dtype.kind == "b" and (dtype != spec.dtype or quant):
        raise _RefusedError(f"bool is not converted to {dtype}.")
    if quant:
        _check_quant(spec, wanted, dtype, quant)
    return replace(spec, dtype=dtype, quant=quant)


def _check_quant(spec: TensorSpec, wanted: ConversionSpec, dtype: np.dtype, quant: Quant) -> None:
    if dtype.kind not in "iu":
        raise _RefusedError(f"quant needs an integer dtype, got {dtype}.")
    if not 0 < quant.scale < math.inf:
        raise _RefusedError(f"quant needs a scale above 0, got {quant.scale}.")
    if not np.iinfo(dtype).min <= quant.zero_point <= np.iinfo(dtype).max:
        raise _RefusedError(f"the zero point {quant.zero_point} does not fit {dtype}.")
    if spec.dtype.kind != "f" and not spec.quant and not quant.scale.is_integer():
        raise _RefusedError(f"the model has plain {spec.dtype}, which holds no fractions.")
    if quant.zero_point and wanted.dtype == "qsymm16":
        raise _RefusedError(f"qsymm16 has no zero point, got {quant.zero_point}.")


def _implied_quant(spec: TensorSpec, wanted: ConversionSpec, dtype: np.dtype) -> Quant | None:
    """Choose the quantisation where the caller gave none.

    A quantised type takes the model's scale. Another plain integer type is refused for a quantised
    tensor, since it could mean the real values or the stored ones.
    """
    if wanted.dtype == "qsymm16" and spec.quant:
        return Quant(spec.quant.scale, 0)
    if wanted.dtype == "qasymm8" and spec.quant and spec.dtype.itemsize == 1:
        return Quant(spec.quant.scale, spec.quant.zero_point - np.iinfo(spec.dtype).min)
    if wanted.dtype in _STORED_AS:
        raise _RefusedError(f"{wanted.dtype} needs quant=(scale, zero_point) for {spec.dtype}.")
    if dtype == spec.dtype:
        return spec.quant
    if spec.quant and dtype.kind in "iu":
        raise _RefusedError(
            f"{dtype} could hold real values or the model's stored ones. "
            f"Add quant=(1, 0) for the first, or quant={tuple(spec.quant)} for the second."
        )
    return None
