"""What the names of an ONNX graph stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from trilane.workers.compute.ir.emitter import Emitter
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.structure.branches import Gate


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
            enters = self._is_branch and value is not None and value.array is None
            self._values[name] = self.gated(value) if value and enters else value
        return self._values[name]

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
