"""What a translator sees of a TFLite operator, and the registry of translators.

A translator consumes each option that it understands. If one is left over and is not at its
default, the node is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.graph import InternalGraph
from trilane.workers.compute.builder.lowering import Activation, QuantOption
from trilane.workers.compute.builder.tensor import IrTensor, Tensor
from trilane.workers.compute.importers.from_tflite.file import FileOperator
from trilane.workers.compute.ir.emitter import rank_of
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.shapes import OperandError
from trilane.workers.compute.workspace import DType

_ACTIVATIONS: list[Activation] = [None, "relu", "relu1", "relu6", "tanh"]
_REQUIRED = object()


@dataclass
class SourceNode:
    """One TFLite operator with its inputs. ``node[i]`` is an input that must be there."""

    graph: InternalGraph
    operator: FileOperator
    inputs: list[Tensor | None]
    dtype: DType
    """The type of its first output. ``quant`` is that output's too."""
    quant: QuantOption
    state: Callable[[int], Tensor]
    """Makes the variable at this position an input of the model, and returns it."""
    keep: Callable[[int, Tensor], None]
    """Makes a tensor an output of the model, as the next value of the variable at this position."""

    def __getitem__(self, position: int) -> Tensor:
        if value := self.optional(position):
            return value
        raise OperandError(f"lacks input {position}")

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def stored(self, position: int) -> Value:
        """The IR value of an input's elements, as they are stored."""
        return self.graph.recorder.ir_tensor(self[position]).stored

    def emit(self, op: Operator, *inputs: Value | None) -> list[Tensor]:
        """Apply an operator of the core that ``Graph`` does not offer. Results have no quant."""
        results = self.graph.recorder.lowering.emit_all(op, inputs)
        return [self.graph.recorder.add_tensor(IrTensor(value)) for value in results]

    def apply(self, name: str, *operands: object, **options: object) -> Tensor:
        """Call the graph's method of this name, in any letter case."""
        return cast(Tensor, self.graph.apply(name, *operands, **options))

    def numbers(self, position: int) -> list[int]:
        """Return the integers of an input that must be known before the model runs."""
        array = self.stored(position).array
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
        return rank_of(self.stored(position))

    def option(self, name: str, default: Any = _REQUIRED) -> Any:
        """Consume an option, and return its value."""
        self.operator.non_default.discard(name)
        if name not in self.operator.options and default is _REQUIRED:
            raise OperandError(f"lacks its option {name}")
        return self.operator.options.get(name, default)

    def pair(self, pattern: str, height: str = "H", width: str = "W") -> tuple[int, int]:
        """Consume the two options whose names fit a pattern, as (height, width)."""
        return self.option(pattern.format(height)), self.option(pattern.format(width))

    def ignore(self, *names: str) -> None:
        """Consume options unread, such as those that only choose among LiteRT's approximations."""
        self.operator.non_default.difference_update(names)

    @property
    def activation(self) -> Activation:
        code: int = self.option("FusedActivationFunction", 0)
        if not 0 <= code < len(_ACTIVATIONS):
            raise NotSupportedError(f"fused activation {code}")
        return _ACTIVATIONS[code]

    @property
    def padding(self) -> Literal["same", "valid"]:
        if (code := self.option("Padding")) not in (0, 1):
            raise NotSupportedError(f"padding {code}")
        return "valid" if code else "same"


Translator: TypeAlias = Callable[[SourceNode], Tensor | Sequence[Tensor]]
TRANSLATORS: dict[str, Translator] = {}


def translates(*names: str) -> Callable[[Translator], Translator]:
    """Register a function as the translator of these TFLite operators."""

    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register
