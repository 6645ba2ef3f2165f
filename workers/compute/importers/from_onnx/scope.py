"""What the names of an ONNX graph stand for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self

import numpy as np

from trilane.workers.compute.ir.emitter import Emitter
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.structure.branches import Gate


class TensorList(Value):
    """A sequence of tensors. It is no tensor, so only the translators of sequences accept it.

    ``tensors`` are its items. A subclass, whose length depends on the run, has other tensors there.
    """

    def __init__(self, tensors: Iterable[Value]) -> None:
        super().__init__(np.dtype(object), None)
        self.tensors = list(tensors)

    def with_tensors(self, tensors: Iterable[Value]) -> Self:
        twin = copy.copy(self)
        twin.tensors = list(tensors)
        return twin


class Scope:
    """The values of one graph's names. A name has no value if what makes it was refused."""

    def __init__(self, outer: Scope | None = None) -> None:
        self._values: dict[str, Value | None] = {}
        self._outer, self._is_branch = outer, False
        self.gated: Callable[[Value], Value] = outer.gated if outer else lambda value: value
        """Passes a value through the gate of the innermost branch, if this scope is in one."""

    def __contains__(self, name: object) -> bool:
        return name in self._values or (self._outer is not None and name in self._outer)

    def declare(self, names: Iterable[str]) -> None:
        self._values.update(dict.fromkeys(names))

    def define(self, name: str, value: Value | None) -> None:
        self._values[name] = value

    def find(self, name: str) -> Value | None:
        """Look a name up, here or in an outer scope. ``None`` means that it was refused."""
        if name not in self._values and self._outer is not None:
            value = self._outer.find(name)
            self._values[name] = self._enter(value) if value and self._is_branch else value
        return self._values[name]

    def _enter(self, value: Value) -> Value:
        if isinstance(value, TensorList):
            return value.with_tensors(map(self._enter, value.tensors))
        return self.gated(value) if value.array is None else value

    def branch(self, node: Emitter, condition: Value, truth: bool) -> Scope:
        """Make the scope of one branch of an ``If``.

        Outer values enter it through a ``Gate`` on the condition, except for constants, which stay
        constants.
        """
        inner = Scope(self)
        inner._is_branch, inner.gated = True, partial(node.emit, Gate(truth), condition)
        return inner

    def apart(self) -> Scope:
        """Make the scope of a function that is called here, which sees none of these names."""
        inner = Scope()
        inner.gated = self.gated
        return inner
