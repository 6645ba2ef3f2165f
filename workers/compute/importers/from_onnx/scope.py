"""What the names of an ONNX graph stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from trilane.workers.compute.ir.emitter import Emitter
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.structure.branches import Gate


class Scope:
    """The values of one graph's names. A name has no value if what makes it was refused."""

    def __init__(
        self, outer: Scope | None = None, enter: Callable[[Value], Value] = lambda value: value
    ) -> None:
        self._values: dict[str, Value | None] = {}
        self._outer, self._enter = outer, enter

    def __contains__(self, name: object) -> bool:
        return name in self._values or (self._outer is not None and name in self._outer)

    def declare(self, names: Iterable[str]) -> None:
        self._values.update(dict.fromkeys(names))

    def define(self, name: str, value: Value) -> None:
        self._values[name] = value

    def find(self, name: str) -> Value | None:
        """Look a name up, here or in an outer scope. ``None`` means that it was refused."""
        if name not in self._values and self._outer is not None:
            value = self._outer.find(name)
            self._values[name] = value and self._enter(value)
        return self._values[name]

    def need(self, name: str) -> Value:
        """Look up a name that is known to have a value."""
        value = self.find(name)
        assert value
        return value

    def branch(self, node: Emitter, condition: Value | None, truth: bool) -> Scope:
        """Make the scope of one branch of an ``If``.

        Outer values enter it through a ``Gate`` on the condition, except for constants, which stay
        constants.
        """

        def enter(value: Value) -> Value:
            if condition is None or value.array is not None:
                return value
            return node.emit(Gate(truth), condition, value)

        return Scope(self, enter)
