"""The registry of the operators of ``Graph``.

Each operator is one method. Its annotations say which arguments are tensors, and how the others are
checked.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np

from trilane.runtime.tensors import DTYPE_NAMES
from trilane.workers.compute.shapes import OperandError

_Method = TypeVar("_Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Definition:
    """One operator: its number in ``Op``, and the method that implements it."""

    number: int
    function: Callable[..., Any]
    signature: inspect.Signature

    @property
    def name(self) -> str:
        return self.function.__name__

    def takes_tensors(self, parameter: str) -> bool:
        return self.takes(parameter, "Operand") or self.takes(parameter, "Indices")

    def takes(self, parameter: str, kind: str) -> bool:
        """Whether the text of a parameter's annotation mentions this type."""
        return kind in self.signature.parameters[parameter].annotation

    def option(self, name: str, given: object) -> Any:
        """Check an option against its annotation, and return it as it is to be recorded.

        Words are taken in any letter case.
        """
        if self.takes(name, "DTypeLike"):
            return dtype_name(given)
        return checked(name, given.lower() if isinstance(given, str) else given, self._hints[name])

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.function)


DEFINITIONS: dict[str, Definition] = {}


def operator(number: int) -> Callable[[_Method], _Method]:
    """Make a method an operator with this number in ``Op``. The number must never change.

    The method receives an ``IrTensor`` for each ``Operand`` or ``Indices``, with its options
    checked already, and returns one or more ``IrTensor``s.
    """

    def register(function: _Method) -> _Method:
        assert all(number != other.number for other in DEFINITIONS.values())
        definition = Definition(number, function, inspect.signature(function))
        DEFINITIONS[definition.name] = definition

        @functools.wraps(function)
        def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
            return self._recorder.apply(definition, arguments, options)

        return typing.cast(_Method, method)

    return register


def checked(name: str, given: object, kind: Any) -> Any:
    """Convert an argument to the type ``kind``, or raise an error that names the argument."""
    try:
        return msgspec.convert(msgspec.to_builtins(given, enc_hook=_from_numpy), kind)
    except (msgspec.ValidationError, TypeError):
        wanted = getattr(kind, "__name__", "") if isinstance(kind, type) else str(kind)
        for noise in ("typing.", "Literal", "Union", "Optional", "collections.abc."):
            wanted = wanted.replace(noise, "")
        raise OperandError(f"needs {name} as {wanted}, got {given!r:.100}") from None


def _from_numpy(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError


def dtype_name(given: Any) -> str:
    try:
        if given is not None:
            return DTYPE_NAMES[np.dtype(given).newbyteorder("=")]
    except (TypeError, ValueError, KeyError, SyntaxError):
        pass
    raise OperandError(
        f"needs one of the types {', '.join(DTYPE_NAMES.values())}, got {given!r:.100}"
    )
