"""Descriptions of a model's inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Quant(NamedTuple):
    """Affine quantisation: real = scale * (stored - zero_point)."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a model.

    A dimension of ``shape`` is ``None`` where it is dynamic, and ``shape`` itself is ``None``
    where not even the rank is known. ``layout`` is ``"NCHW"`` or ``"NHWC"`` where the model
    shows that the tensor is an image, else ``None``.
    """

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any]
    layout: str | None = None
    quant: Quant | None = None


class Signature(NamedTuple):
    """What a model takes and gives, in order."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
