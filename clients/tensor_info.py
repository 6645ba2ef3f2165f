"""The layout and type in which a caller holds a tensor, where they differ from the model's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.client import MAX_TENSORS, ConversionSpec
from trilane.runtime.tensors import DTYPE_NAMES
from trilane.runtime.text import encodable

_LAYOUTS = {name: name for name in ("NHWC", "NCHW", "TRIV", "TRIV2", "RAW")}
_LAYOUTS |= {"SRNPU": "TRIV"}
_MODEL_LAYOUTS = {name: name for name in ("NHWC", "NCHW")}
_QUANTISED = {"qasymm8": "qasymm8", "srnpu": "qasymm8", "qsymm16": "qsymm16"}


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """The caller's side of one input or output. What is left out stays as the model has it.

    ``layout`` is ``"NHWC"``, ``"NCHW"``, ``"TRIV"``, ``"TRIV2"``, or ``"RAW"`` for flat.
    ``dtype`` is a numpy type, ``"qasymm8"`` or ``"qsymm16"``. ``quant`` is (scale, zero point).
    ``model_layout`` says where the model has its channels, if ``TensorSpec.layout`` does not.
    """

    layout: str | None = None
    dtype: DTypeLike | None = None
    quant: tuple[float, int] | None = None
    model_layout: str | None = None

    def __post_init__(self) -> None:
        _conversion(self, None)  # which checks the fields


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
    return ConversionSpec(
        tensor,
        _layout("layout", info.layout, _LAYOUTS),
        _dtype(info.dtype),
        _quant(info.quant),
        _layout("model_layout", info.model_layout, _MODEL_LAYOUTS),
    )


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


def _quant(given: Any) -> tuple[float, int] | None:
    match given:
        case None:
            return None
        case (float() | int() | np.number() as scale, int() | np.integer() as zero):
            if 0 < float(scale) < math.inf and abs(int(zero)) < 2**63:
                return float(scale), int(zero)
    raise InvalidArgumentError(f"quant must be (a scale above 0, a zero point), got {given!r}.")
