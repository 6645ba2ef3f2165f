"""What an operator is: attributes, a type rule, a shape rule and a kernel, in one class."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.tensors import Array
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, check_limits, is_static
from trilane.workers.compute.workspace import DType, Workspace, aligned_empty


def _types(names: str) -> frozenset[DType]:
    return frozenset(map(np.dtype, names.split()))


BOOL = _types("bool")
INDICES = _types("int32 int64")
BYTES = _types("int8 uint8")
INTEGERS = _types("int8 int16 int32 int64 uint8 uint16 uint32 uint64")
SINGLE = _types("float32")
WIDE_FLOATS = _types("float32 float64")
"""The floats without float16. For an operator that takes these, importers widen float16."""
FLOATS = WIDE_FLOATS | _types("float16")
NUMBERS = FLOATS | INTEGERS
ALL_TYPES = NUMBERS | BOOL


def limits_of(dtype: DType) -> tuple[Any, Any]:
    """Return the lowest and the highest value of a type, which for floats are the infinities."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


class Operand(NamedTuple):
    """One input of an operator."""

    name: str
    types: frozenset[DType] | None = None
    """The types that it may have. ``None`` marks operands that share one of the operator's."""
    optional: bool = False
    decides_shape: bool = False
    """Whether the shape rule reads its elements, which must then be known to make a plan."""


def sizes(name: str, *, optional: bool = False) -> Operand:
    """Declare an operand that lists sizes, bounds or axes."""
    return Operand(name, INDICES, optional, decides_shape=True)


class Operator(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    """The base of all operators.

    A subclass's fields are its attributes, which are validated on import and stored in the image.
    """

    operands: ClassVar[tuple[Operand, ...]] = (Operand("x"),)
    variadic: ClassVar[bool] = False
    """Whether the last operand repeats."""
    types: ClassVar[frozenset[DType]] = ALL_TYPES
    """The types allowed for the operands that name none of their own. Those must all agree."""
    result_type: ClassVar[DType | None] = None
    """The type of the result, if that is not the type which the operands share."""
    in_onnx: ClassVar[bool] = True
    """Whether this is the ONNX operator of the same name."""
    only_moves: ClassVar[bool] = False
    """Whether the kernel just copies elements, and so can run on unknown ones."""
    reads_data: ClassVar[bool] = True
    """Whether the kernel reads elements. If not, it gets a ``TensorMeta`` for each operand."""
    foldable: ClassVar[bool] = True
    """Whether it may be computed ahead of the run.

    That is false where small operands and results do not bound the work.
    """
    varies: ClassVar[bool] = False
    """Whether equal operands may give other results. Such an operator must not be ``foldable``."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def dtype(self, shared: DType) -> DType | list[DType]:
        """The type rule: the type of the result, or a list if there are several."""
        return shared if self.result_type is None else self.result_type

    def shape(self, *operands: Any, **_: Any) -> Shape | list[Shape]:
        """The shape rule: return the result's shape, or a list if there are several.

        It takes a ``TensorMeta`` for each operand, and must check all that ``run`` relies on.
        """
        raise NotImplementedError

    def run(self, work: Workspace, *arrays: Any, **_: Any) -> None:
        """The numpy kernel. It takes the result arrays to fill, and then the operands.

        All are contiguous, no result overlaps an operand, and some result is not empty. Every
        element must be written, since what is there already may be another client's data.
        """
        raise NotImplementedError

    def is_view(self, x: Shape, result: Shape) -> bool:
        """Whether, at these shapes, the result is the bytes of the first operand as they are."""
        return False

    def operand(self, position: int) -> Operand:
        return self.operands[min(position, len(self.operands) - 1)]

    def result_dtypes(self, dtypes: Sequence[DType | None]) -> list[DType]:
        """Check the operands' number and types, and return the results' types.

        ``None`` stands for an operand that is left out.
        """
        extra = len(dtypes) - len(self.operands)
        if extra < 0 or (extra and not self.variadic):
            raise OperandError(f"takes {len(self.operands)} operands, got {len(dtypes)}")
        shared = []
        for position, dtype in enumerate(dtypes):
            operand = self.operand(position)
            if dtype is None:
                if not operand.optional:
                    raise OperandError(f"needs its operand '{operand.name}'")
            elif dtype not in (operand.types or self.types):
                raise NotSupportedError(f"type {dtype} for operand '{operand.name}'")
            elif operand.types is None:
                shared.append(dtype)
        if len(set(shared)) > 1:
            raise OperandError(f"needs operands of one type, got {', '.join(map(str, shared))}")
        result = self.dtype(shared[0] if shared else np.dtype(np.int64))
        return result if isinstance(result, list) else [result]

    def result_shapes(self, operands: Sequence[TensorMeta | None]) -> list[Shape]:
        """Run the shape rule, and check its results against the limits."""
        result = self.shape(*operands)
        shapes = result if isinstance(result, list) else [result]
        for shape in shapes:
            check_limits(shape)
        return shapes

    def evaluate(
        self,
        work: Workspace,
        operands: Sequence[TensorMeta | None],
        shapes: Sequence[Shape],
        dtypes: Sequence[DType],
    ) -> list[Array]:
        """Run the kernel outside any plan, on operands whose elements are known."""
        results = []
        for shape, dtype in zip(shapes, dtypes, strict=True):
            assert is_static(shape)
            results.append(aligned_empty(shape, dtype))
        arrays = [x.data if x and self.reads_data else x for x in operands]
        if any(result.size for result in results):
            with np.errstate(all="ignore"):
                self.run(work, *results, *arrays)
        return results


class Copying(Operator):
    """An operator whose kernel is a list of strided copies, which native code can make as well."""

    def copies(self, *arrays: Any, **_: Any) -> Iterable[tuple[Array, Array]]:
        """List the copies in order, as (target, source) views. A source may broadcast.

        It takes the arrays that ``run`` takes, and may read the elements only of the operands that
        decide shapes.
        """
        raise NotImplementedError

    def run(self, work: Workspace, *arrays: Any, **_: Any) -> None:
        for target, source in self.copies(*arrays):
            np.copyto(target, source)


CopyPairs: TypeAlias = Iterator[tuple[Array, Array]]

OPERATORS: dict[str, type[Operator]] = {}

_Class = TypeVar("_Class", bound=type[Operator])


def register(operator: _Class) -> _Class:
    """Add an operator to ``OPERATORS``, so that models and images can name it."""
    # This makes msgspec prepare the class's validation, which each worker would otherwise do.
    msgspec.msgpack.Decoder(operator)
    OPERATORS[operator.__name__] = operator
    return operator


def operator_from(attributes: Mapping[str, Any]) -> Operator:
    """Make an operator from its stored attributes, of which "type" names its class."""
    return msgspec.convert(attributes, OPERATORS[attributes["type"]])
