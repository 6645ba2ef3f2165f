"""Operators that the daemon's plug-ins add."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trilane.runtime.errors import NotSupportedError, OperationFailedError
from trilane.runtime.tensors import DTYPE_NAMES, DTYPES, Array
from trilane.workers.compute.ops.base import ALL_TYPES, Operand, Operator, register
from trilane.workers.compute.shapes import Dims, OperandError, Shape, TensorMeta, Unknown
from trilane.workers.compute.workspace import DType, Workspace


class CustomOperator(ABC):
    """An operator for the core. A node's attributes are the constructor's keyword arguments.

    It stands for the ONNX nodes of this ``domain`` and ``name``, or for TFLite's custom operator of
    this ``name``. To refuse a node or its inputs, raise ``ValueError`` from any method but ``run``.
    """

    name: ClassVar[str]
    domain: ClassVar[str] = ""
    version: ClassVar[str] = "1"
    """The version, which is part of the cache's key. Change it with ``dtypes`` or ``shapes``."""

    @classmethod
    def full_name(cls) -> str:
        return full_name(cls.domain, cls.name)

    def dtypes(self, *dtypes: DType) -> Sequence[DTypeLike]:
        """Return the type of each output. By default there is one, like the first input."""
        return dtypes[:1]

    def shapes(self, *shapes: Dims) -> Sequence[Dims]:
        """Return the shape of each output. While compiling, a dynamic size is ``None``."""
        return shapes[:1]

    @abstractmethod
    def run(self, *inputs: Array) -> ArrayLike | tuple[ArrayLike, ...]:
        """Compute the output, or a tuple of outputs. The inputs are read-only."""


CUSTOM_OPERATORS: dict[str, type[CustomOperator]] = {}


def full_name(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


@register
class Custom(Operator, dict=True):
    """The core's operator that calls a plug-in's ``CustomOperator``, and checks what it returns."""

    operator: str
    inputs: int
    attributes: dict[str, Any]

    operands = (Operand("inputs", ALL_TYPES),)
    variadic = True
    in_onnx = False
    foldable = False

    @property
    def name(self) -> str:
        return self.operator

    @cached_property
    def _plug_in(self) -> CustomOperator:
        if self.operator not in CUSTOM_OPERATORS:
            raise MissingOperatorError(
                f"it needs the custom operator {self.operator!r}, whose plug-in is not installed."
            )
        try:
            return CUSTOM_OPERATORS[self.operator](**self.attributes)
        except (TypeError, ValueError) as error:
            raise NotSupportedError(f"attributes: {error}") from None

    def result_dtypes(self, dtypes: Sequence[DType | None]) -> list[DType]:
        given = [dtype for dtype in dtypes if dtype is not None]
        if not len(given) == len(dtypes) == self.inputs:
            raise NotSupportedError("an input that is left out")
        plug_in = self._plug_in
        try:
            return [DTYPES[DTYPE_NAMES[np.dtype(dtype)]] for dtype in plug_in.dtypes(*given)]
        except (TypeError, ValueError) as error:
            raise NotSupportedError(f"these inputs: {error}") from None

    def shape(self, *operands: TensorMeta) -> list[Shape]:
        given = (tuple(n if isinstance(n, int) else None for n in x.shape) for x in operands)
        try:
            shapes = self._plug_in.shapes(*given)
        except ValueError as error:
            raise OperandError(f"refuses its inputs: {error}") from None
        return [tuple(Unknown() if n is None else int(n) for n in shape) for shape in shapes]

    def run(self, work: Workspace, *arrays: Array) -> None:
        count = len(arrays) - self.inputs
        inputs = [array.view() for array in arrays[count:]]
        for array in inputs:
            array.setflags(write=False)
        given = self._plug_in.run(*inputs)
        results = list(map(np.asarray, given if isinstance(given, tuple) else [given]))
        shapes, promised = ([x.shape for x in side] for side in (results, arrays[:count]))
        if shapes != promised:
            raise OperationFailedError(
                f"{self.name} gave shapes {shapes}, and promised {promised}."
            )
        for out, result in zip(arrays, results, strict=False):
            np.copyto(out, result, "same_kind")


class MissingOperatorError(NotSupportedError):
    """A compiled model needs a plug-in that is not installed.

    Unlike any other refusal of a compiled model, this is no sign of damage.
    """
