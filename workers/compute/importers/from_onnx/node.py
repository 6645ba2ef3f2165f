"""Translates one ONNX node into the core's operators.

Most nodes become the operator of the same name. The rest have a translator, which removes each
attribute that it understands. If any attribute is left over, the node is refused. An operator
with neither is expanded, if the specification defines it as a function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np
from onnx import GraphProto

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.functions import defined_operators
from trilane.workers.compute.importers.from_onnx.scope import Scope
from trilane.workers.compute.ir.emitter import Emitter
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.base import FLOATS, OPERATORS, Operator
from trilane.workers.compute.ops.custom import full_name
from trilane.workers.compute.shapes import OperandError

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """The attributes of an operator that the specification does not describe."""


class RefusedWithinError(Exception):
    """A node cannot be translated, because of a refusal that has been noted already."""

    @staticmethod
    def check(values: Sequence[Value | None]) -> list[Value]:
        """Return the values, or raise this error if one was refused."""
        if not all(values):
            raise RefusedWithinError
        return list(filter(None, values))


@dataclass
class SourceNode(Emitter):
    """One ONNX node, as its translator sees it."""

    op_type: str
    opset: int
    inputs: list[Value | None]
    attributes: dict[str, Any]
    output_count: int
    domain: str
    scope: Scope
    read_graph: Callable[[GraphProto, Mapping[str, Value | None], Scope], list[Value | None]]
    """Translates a graph within the node, on these inputs and in this scope."""
    _expand: Callable[[], Sequence[Value]]

    def expand(self) -> Sequence[Value]:
        """Translate the node, as the file has it, by the specification's function for it."""
        self.attributes = {}
        return self._expand()

    def input(self, position: int) -> Value:
        if value := self.optional_input(position):
            return value
        raise OperandError(f"lacks input {position}")

    def accept(self, name: str, *values: object) -> None:
        """Consume an attribute that is absent, or has a value that asks for nothing special."""
        if (value := self.attributes.pop(name, values[0])) not in values:
            raise NotSupportedError(f"attribute {name}={value}")

    def optional_input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def operator(self, kind: type[Operator] | None = None) -> Operator:
        """Make an operator, by default that of the same name, from all the remaining attributes."""
        return self.options(kind or OPERATORS[self.op_type])

    def options(self, kind: type[_Struct]) -> _Struct:
        """Consume all the remaining attributes, as the fields of a struct that checks them."""
        attributes, self.attributes = self.attributes, {}
        try:
            return msgspec.convert(attributes, kind)
        except msgspec.ValidationError as error:
            raise NotSupportedError(f"attributes: {error}".replace("$.", "")) from None


Translator = Callable[[SourceNode], Value | Sequence[Value]]
_Translator = TypeVar("_Translator", bound=Translator)
_TRANSLATORS: dict[str, Translator] = {}


def supported_operators() -> set[str]:
    """Name the operators that the core reads. Those of another domain start with its name."""
    same = {name for name, operator in OPERATORS.items() if operator.in_onnx}
    return {*same, *_TRANSLATORS, *(full_name(*key) for key in defined_operators())} - {
        "SequenceMap"
    }


def has_translator(name: str) -> bool:
    return name in _TRANSLATORS or (name in OPERATORS and OPERATORS[name].in_onnx)


def translate(node: SourceNode) -> Sequence[Value]:
    result = _TRANSLATORS.get(full_name(node.domain, node.op_type), same_name)(node)
    if node.attributes:
        raise NotSupportedError(f"attribute {', '.join(node.attributes)}")
    return [result] if isinstance(result, Value) else result


def translates(*op_types: str) -> Callable[[_Translator], _Translator]:
    """Register a function as the translator of these operators: "Conv", or "domain.Conv"."""

    def register(translator: _Translator) -> _Translator:
        _TRANSLATORS.update(dict.fromkeys(op_types, translator))
        return translator

    return register


def same_name(node: SourceNode) -> Sequence[Value]:
    """Translate a node to the core's operator of the same name.

    Where an old opset has an attribute in the place of an input of the same name, it becomes a
    constant operand.
    """
    operands = OPERATORS[node.op_type].operands
    inputs = node.inputs + [None] * (len(operands) - len(node.inputs))
    for position, operand in enumerate(operands):
        if operand.name in node.attributes:
            dtype = np.int64 if operand.decides_shape else node.input(0).dtype
            if not operand.decides_shape and dtype not in FLOATS:
                raise OperandError(f"cannot take {dtype} in opset {node.opset}")
            inputs[position] = constant(node.attributes.pop(operand.name), dtype)
    return node.emit_all(node.operator(), inputs)
