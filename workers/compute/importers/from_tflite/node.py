"""What a translator sees of a TFLite operator, and the registry of translators.

A translator consumes each option that it understands. If one is left over and is not at its
default, the node is refused.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar, cast

import msgspec
import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.tensors import TensorSpec
from trilane.workers.compute.builder.graph import InternalGraph
from trilane.workers.compute.builder.lowering import Activation, Lowering, QuantOption
from trilane.workers.compute.builder.tensor import Operand, Tensor
from trilane.workers.compute.importers.from_tflite.file import FileOperator, FileTensor, Subgraph
from trilane.workers.compute.importers.from_tflite.options import read_custom_options
from trilane.workers.compute.importers.from_tflite.scope import Handle, Scope
from trilane.workers.compute.importers.from_tflite.weights import dtype_of, is_quantised
from trilane.workers.compute.ir.emitter import rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.shapes import OperandError, resolve_axis
from trilane.workers.compute.workspace import DType

_ACTIVATIONS: list[Activation] = [None, "relu", "relu1", "relu6", "tanh"]
_REQUIRED = object()

_T = TypeVar("_T")


@dataclass(frozen=True)
class Complex:
    """A complex tensor, which the core holds as two real ones."""

    real: Tensor
    imag: Tensor


@dataclass(frozen=True)
class Blockwise:
    """A matrix of integers, with a float32 scale for each of the equal blocks of each row."""

    steps: Tensor
    scales: Tensor
    size: int
    """The length of a block."""


Item: TypeAlias = Tensor | Complex | Handle | Blockwise
"""What one of the file's tensors becomes."""
_KINDS = {Complex: "a complex tensor", Handle: "a resource", Blockwise: "blockwise weights"}


class RefusedWithinError(Exception):
    """A node cannot be translated, because of a refusal that has been noted already."""


@dataclass(frozen=True)
class Context:
    """Where in the model's control flow a subgraph runs."""

    repeats: bool = False
    branch: tuple[Value, bool] | None = None
    """The condition of the innermost ``IF`` that it depends on, and the value that takes it."""


@dataclass
class SourceNode:
    """One TFLite operator with its inputs. ``node[i]`` is a real tensor that must be there.

    A translator assigns to an input that is a variable tensor by replacing that entry of
    ``inputs``. The state of an LSTM or an RNN is ``None`` until its shape is known.
    """

    graph: InternalGraph
    subgraph: Subgraph
    operator: FileOperator
    inputs: list[Item | None]
    variables: Scope
    context: Context
    call: Callable[[int, Sequence[Item], Context], list[Item]]
    """Translates the subgraph of this index on these inputs, and returns its outputs."""
    subgraphs: dict[int, Subgraph]

    def __getitem__(self, position: int) -> Tensor:
        if value := self.optional(position):
            return value
        raise OperandError(f"lacks input {position}")

    def item(self, position: int) -> Item | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def optional(self, position: int) -> Tensor | None:
        if isinstance(item := self.item(position), Complex | Handle | Blockwise):
            raise NotSupportedError(f"{_KINDS[type(item)]} as input {position}")
        return item

    def blockwise(self, position: int) -> Blockwise | None:
        """Return an input as blocks, if it is a constant with scales for blocks or whole rows."""
        if isinstance(item := self.item(position), Blockwise):
            return item
        declared, stored = self.declared(position), self.value(self[position])
        by_row = len(declared.scales) == 1 or not declared.axis
        if not (is_quantised(declared) and by_row) or any(declared.zero_points):
            return None
        if stored.array is None or stored.dtype != np.int8 or stored.rank != 2:
            return None
        rows, depth = stored.array.shape
        scales = np.resize(np.array(declared.scales, np.float32), rows)[:, None]
        return Blockwise(self.tensor(stored), self.graph.constant(scales), depth)

    def declared(self, position: int) -> FileTensor:
        """Return an input as the file declares it."""
        if self.operator.inputs[position : position + 1] in ([], [-1]):
            raise OperandError(f"lacks input {position}")
        return self.subgraph.tensors[self.operator.inputs[position]]

    def output(self, position: int = 0) -> FileTensor:
        """Return an output as the file declares it."""
        if position >= len(self.operator.outputs):
            raise OperandError(f"lacks output {position}")
        return self.subgraph.tensors[self.operator.outputs[position]]

    @property
    def dtype(self) -> DType:
        """The type of the first output."""
        return dtype_of(self.output())

    @property
    def quant(self) -> QuantOption:
        return quant_of(self.output())

    @property
    def lowering(self) -> Lowering:
        return self.graph.recorder.lowering

    def value(self, x: Operand) -> Value:
        """Return the IR value of a tensor's elements as they are stored, or make a constant."""
        return self.graph.recorder.ir_tensor(x).stored if isinstance(x, Tensor) else constant(x)

    def tensor(self, stored: Value, quant: QuantOption = None) -> Tensor:
        return self.graph.recorder.add_tensor(self.lowering.with_quant(stored, quant))

    def emit_all(self, op: Operator, *inputs: Operand | None) -> list[Tensor]:
        """Apply an operator of the core to the stored elements of tensors.

        Results have no quant. One that becomes the node's output gets what the file declares.
        """
        values = [None if x is None else self.value(x) for x in inputs]
        return list(map(self.tensor, self.lowering.emit_all(op, values)))

    def emit(self, op: Operator, *inputs: Operand | None) -> Tensor:
        return self.emit_all(op, *inputs)[0]

    def apply(self, name: str, *operands: object, **options: object) -> Tensor:
        """Call the graph's method of this name, in any letter case."""
        return cast(Tensor, self.graph.apply(name, *operands, **options))

    def real(self, position: int) -> Tensor:
        """Return an input, dequantised if it is quantised."""
        x = self[position]
        return self.graph.dequantize(x) if self.graph.recorder.ir_tensor(x).quantised else x

    def like_output(self, position: int) -> Tensor:
        """Return an input with the first output's quant, for the kernels that ignore its own."""
        x = self[position]
        return x if x.quant == self.quant else self.tensor(self.value(x), self.quant)

    def finish(self, real: Tensor) -> Tensor:
        """Quantise real values, if the first output is quantised."""
        return self.graph.quantize(real, self.dtype, self.quant) if self.quant else real

    def wide(self, x: Tensor) -> Tensor:
        """Convert sizes or indices to int64."""
        return self.graph.cast(x, np.int64, saturate=False)

    def size(self, x: Tensor, axis: int) -> Tensor:
        """Return the size of an axis, as a list of one int64."""
        return self.graph.gather(self.graph.shape(x), [axis])

    def join(self, *parts: Tensor | int) -> Tensor:
        """Make one list of int64 from numbers and from such lists."""
        return self.graph.concatenation([[x] if isinstance(x, int) else x for x in parts], 0)

    def numbers(self, position: int) -> list[int]:
        """Return the integers of an input that must be known before the model runs."""
        array = self.value(self[position]).array
        if array is None:
            raise NotSupportedError(f"input {position} computed by the model")
        if array.dtype.kind != "i":
            raise OperandError(f"needs integers as input {position}, got {array.dtype}")
        return list(array.reshape(-1).tolist())

    def number(self, position: int) -> int:
        if len(numbers := self.numbers(position)) != 1:
            raise OperandError(f"needs one number as input {position}, got {len(numbers)}")
        return numbers[0]

    def rank(self, position: int) -> int:
        return rank_of(self.value(self[position]))

    def known_size(self, position: int, axis: int) -> int:
        """Return the size of an input's axis, which must be known before the model runs."""
        size = (self[position].shape or ())[resolve_axis(axis, self.rank(position))]
        if size is None:
            raise NotSupportedError(f"a dynamic size on axis {axis} of input {position}")
        return size

    def option(self, name: str, default: Any = _REQUIRED) -> Any:
        """Consume an option, and return its value."""
        self.operator.non_default.discard(name)
        if name not in self.operator.options and default is _REQUIRED:
            raise OperandError(f"lacks its option {name}")
        return self.operator.options.get(name, default)

    def custom_options(self, kind: type[_T]) -> _T:
        """Decode a custom operator's map of options, and check it against a type."""
        encoded = self.operator.custom_options
        try:
            options = read_custom_options(bytes(encoded)) if encoded else {}
        except (ValueError, TypeError, LookupError, RecursionError, OverflowError, struct.error):
            raise NotSupportedError("options that are no FlexBuffers map") from None
        try:
            return msgspec.convert(options, kind, strict=False)
        except msgspec.ValidationError as error:
            raise NotSupportedError(f"a bad option: {error}".replace("$.", "")) from None

    def pair(self, pattern: str, height: str = "H", width: str = "W") -> tuple[int, int]:
        """Consume the two options whose names fit a pattern, as (height, width)."""
        return self.option(pattern.format(height)), self.option(pattern.format(width))

    def ignore(self, *names: str) -> None:
        """Consume options unread, such as those that only choose among LiteRT's approximations."""
        self.operator.non_default.difference_update(names)

    @property
    def activation(self) -> Activation:
        """The fused activation, as LiteRT's recurrent and hybrid dense layers apply it."""
        return _activation_of(self.option("FusedActivationFunction", 0))

    @property
    def clamp(self) -> Activation:
        """The fused activation, as LiteRT's other kernels apply it."""
        return clamp_of(self.option("FusedActivationFunction", 0))

    @property
    def padding(self) -> Literal["same", "valid"]:
        if (code := self.option("Padding")) not in (0, 1):
            raise NotSupportedError(f"padding {code}")
        return "valid" if code else "same"


def clamp_of(code: int) -> Activation:
    """Most of LiteRT's kernels can only limit their results to a range, and so ignore a tanh."""
    activation = _activation_of(code)
    return None if activation == "tanh" else activation


def _activation_of(code: int) -> Activation:
    if not 0 <= code < len(_ACTIVATIONS):
        raise NotSupportedError(f"fused activation {code}")
    return _ACTIVATIONS[code]


def quant_of(tensor: FileTensor) -> QuantOption:
    """Return the scale and the zero point of a tensor that the model computes."""
    if not is_quantised(tensor):
        return None
    if len(tensor.scales) > 1:
        raise NotSupportedError("an activation that is quantised by channel")
    return tensor.scales[0], (tensor.zero_points or [0])[0]


def spec_of(tensor: FileTensor) -> TensorSpec:
    return TensorSpec(tensor.name, tensor.shape, dtype_of(tensor), quant=quant_of(tensor))


Translator: TypeAlias = Callable[[SourceNode], Item | Sequence[Item]]
TRANSLATORS: dict[str, Translator] = {}

_Translator = TypeVar("_Translator", bound=Translator)


def translates(*names: str) -> Callable[[_Translator], _Translator]:
    """Register a function as the translator of these TFLite operators."""

    def register(translator: _Translator) -> _Translator:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register
