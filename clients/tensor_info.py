"""The layout and type in which a caller holds a tensor, where they differ from the model's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.records import MAX_TENSORS, ConversionSpec, Scaling
from trilane.runtime.tensors import DTYPE_NAMES, Array
from trilane.runtime.text import encodable

_LAYOUTS = {name: name for name in ("NHWC", "NCHW", "TRIV", "TRIV2", "RAW")}
_LAYOUTS |= {"SRNPU": "TRIV"}
_MODEL_LAYOUTS = {name: name for name in ("NHWC", "NCHW")}
_QUANTISED = {"qasymm8": "qasymm8", "srnpu": "qasymm8", "qsymm16": "qsymm16"}
_MAX_CHANNELS = 4096

PerChannel: TypeAlias = float | Sequence[float] | Array
"""One figure for all channels, or one for each."""


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """The caller's side of one input or output. What is left out stays as the model has it.

    ``layout`` is ``"NHWC"``, ``"NCHW"``, ``"TRIV"``, ``"TRIV2"``, or ``"RAW"`` for flat.
    ``dtype`` is a numpy type, ``"qasymm8"`` or ``"qsymm16"``. ``quant`` is (scale, zero point).
    ``model_layout`` says where the model has its channels, if ``TensorSpec.layout`` does not.

    With ``mean`` or ``std`` the model's value is ``(yours - mean) / std``, where yours has first
    been through any ``quant``. Each of these four figures is one number, or one for each channel.
    """

    layout: str | None = None
    dtype: DTypeLike | None = None
    quant: tuple[PerChannel, PerChannel] | None = None
    model_layout: str | None = None
    mean: PerChannel | None = None
    std: PerChannel | None = None

    def __post_init__(self) -> None:
        """Check the fields, and keep figures as numbers or tuples, so that the info has a hash."""
        mean = None if self.mean is None else _figures("mean", self.mean)
        std = None if self.std is None else _figures("std", self.std, above=0)
        vars(self).update(quant=_quant(self.quant), mean=mean, std=std)
        _conversion(self, None)


Infos: TypeAlias = TensorInfo | Sequence[TensorInfo | None] | Mapping[str, TensorInfo] | None


def parse_infos(option: str, given: Infos) -> tuple[ConversionSpec, ...]:
    """Parse one ``TensorInfo`` for all, a list in the model's order, or a mapping by name."""
    entries: list[tuple[Any, Any]] = [(None, given)]
    if isinstance(given, Mapping):
        entries = [(encodable(str(name)), info) for name, info in given.items()]
    elif isinstance(given, list | tuple):
        entries = list(enumerate(given))
    if len(entries) > MAX_TENSORS or not all(isinstance(i, TensorInfo | None) for _, i in entries):
        raise InvalidArgumentError(
            f"{option} must be a trilane.TensorInfo, or a list or a mapping by name of them, "
            f"got {given!r:.200}."
        )
    return tuple(_conversion(info, tensor) for tensor, info in entries if info is not None)


def _conversion(info: TensorInfo, tensor: str | int | None) -> ConversionSpec:
    """Describe an info on the wire. It has a scaling only where a plain ``quant`` will not do."""
    quant: Any = info.quant
    is_plain = quant is None or list(map(type, quant)) == [float, int]
    scaling = None if is_plain and info.mean is None and info.std is None else _scaling(info)
    return ConversionSpec(
        tensor,
        _layout("layout", info.layout, _LAYOUTS),
        _dtype(info.dtype),
        None if scaling else quant,
        _layout("model_layout", info.model_layout, _MODEL_LAYOUTS),
        scaling,
    )


def _scaling(info: TensorInfo) -> Scaling:
    """Fold the quantisation, the mean and the deviation into a scale and a zero by channel."""
    figures = *(info.quant or (1, 0)), info.mean or 0, info.std or 1
    if len(counts := {np.size(each) for each in figures} - {1}) > 1:
        raise InvalidArgumentError(
            f"quant, mean and std must be for one number of channels, got {sorted(counts)}."
        )
    scale, zero, mean, std = np.broadcast_arrays(*(np.array(x, float, ndmin=1) for x in figures))
    with np.errstate(all="ignore"):  # The daemon refuses what has overflowed.
        return Scaling(tuple((scale / std).tolist()), tuple((zero + mean / scale).tolist()))


def _layout(option: str, given: object, known: Mapping[str, str]) -> Any:
    if given is None or str(given).upper() == "MODEL":
        return None
    if not isinstance(given, str) or given.upper() not in known:
        raise InvalidArgumentError(f"{option} must be one of {', '.join(known)}, got {given!r}.")
    return known[given.upper()]


def _dtype(given: Any) -> str | None:
    word = given.lower() if isinstance(given, str) else None
    if given is None or word == "model":
        return None
    try:
        return _QUANTISED.get(word or "") or DTYPE_NAMES[np.dtype(word or given)]
    except (TypeError, ValueError, KeyError, SyntaxError):
        names = ", ".join([*DTYPE_NAMES.values(), *_QUANTISED])
        raise InvalidArgumentError(f"dtype must be one of {names}, got {given!r}.") from None


def _quant(given: Any) -> tuple[PerChannel, PerChannel] | None:
    match given:
        case None:
            return None
        case (scales, zeros):
            with contextlib.suppress(InvalidArgumentError):
                scale, zero = _figures("scale", scales, above=0), _figures("zero", zeros)
                if isinstance(zeros, int | np.integer) and abs(int(zeros)) < 2**63:
                    return scale, int(zeros)
                if isinstance(zero, tuple) or abs(zero) < 2**63:
                    return scale, zero
    raise InvalidArgumentError(
        f"quant must be (a scale above 0, a zero point), got {given!r:.200}."
    )


def _figures(option: str, given: Any, above: float = -math.inf) -> float | tuple[float, ...]:
    """Parse one number, or one for each channel, which may have further axes of size 1."""
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(given).squeeze()
        is_list = array.dtype.kind in "fiu" and array.ndim <= 1 and 0 < array.size <= _MAX_CHANNELS
        if is_list and np.isfinite(array).all() and array.min() > above:
            return tuple(array.astype(float).tolist()) if array.ndim else float(array)
    raise InvalidArgumentError(
        f"{option} must be a finite number{' above 0' if above == 0 else ''}, or one for each of "
        f"up to {_MAX_CHANNELS} channels, got {given!r:.200}."
    )
