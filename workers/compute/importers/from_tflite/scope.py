"""Follows a model's variables through one translation of it.

A variable is no memory in the core. It stands for the tensor that was last assigned to it. Before
any assignment that is its initial value, or else a hidden input of the model.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from trilane.runtime.tensors import TensorSpec, zeros_of
from trilane.workers.compute.builder.graph import InternalGraph
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.shapes import Unknown, check_limits


@dataclass(frozen=True)
class Handle:
    """Names a variable. A tensor of the type resource holds one."""

    name: str
    container: str = ""
    tensor: int | None = None
    """Its index, if it is a tensor that the file marks as a variable."""


class Scope:
    """A model's variables. A value of ``None`` marks one whose assignment was refused.

    ``blank`` describes those that have no initialiser and so start as zeros, and ``hidden`` those
    that are to be inputs. Both are what earlier translations found out.
    """

    def __init__(
        self,
        graph: InternalGraph,
        blank: Mapping[Handle, TensorSpec],
        hidden: Mapping[Handle, TensorSpec],
    ) -> None:
        self._graph, self.blank = graph, dict(blank)
        self.inputs = {handle: self._input(spec) for handle, spec in hidden.items()}
        self.zeros = {handle: self._zeros(spec) for handle, spec in blank.items()}
        self.initial: dict[Handle, Tensor | None] = dict(self.zeros)
        self.current: dict[Handle, Tensor | None] = {**self.initial, **self.inputs}
        """Each one's value at the operator being translated, and so in the end its final value."""
        self.assigned: dict[Handle, None] = {}
        """Those that a run may assign, apart from their initialisers."""
        self.initialisers: set[int] = set()
        self.tangled: Handle | None = None
        """One that an initialiser uses after the run has, which makes the first run special."""
        self._used: set[Handle] = set()
        self._is_initialising = False

    @property
    def is_complete(self) -> bool:
        """Whether each variable was known from the start. Branches and loops hand on only those."""
        return len(self.blank) == len(self.zeros)

    def read(self, handle: Handle, declared: TensorSpec) -> Tensor | None:
        self._use(handle)
        if handle not in self.current:
            self.current[handle] = self._zeros(self.blank.setdefault(handle, declared))
        return self.current[handle]

    def assign(self, handle: Handle, value: Tensor) -> None:
        self._use(handle)
        if not self._is_initialising:
            self.assigned[handle] = None
            if handle not in self.current:
                spec = TensorSpec(handle.name, value.shape, value.dtype, quant=value.quant)
                self.blank.setdefault(handle, spec)
        self.current[handle] = value

    @contextlib.contextmanager
    def initialising(self, subgraph: int) -> Iterator[None]:
        """Wrap the translation of the subgraph of a ``CALL_ONCE``."""
        outer, self._is_initialising = self._is_initialising, True
        if not outer:
            self.current |= self._unused(self.initial)
        try:
            yield
        finally:
            self._is_initialising = outer
        self.initialisers.add(subgraph)
        if not outer:
            self.initial |= self._unused(self.current)
            self.current |= self._unused(self.inputs)

    def _unused(self, values: Mapping[Handle, Tensor | None]) -> dict[Handle, Tensor | None]:
        return {handle: x for handle, x in values.items() if handle not in self._used}

    def _use(self, handle: Handle) -> None:
        if not self._is_initialising:
            self._used.add(handle)
        elif handle in self._used:
            self.tangled = handle

    def _zeros(self, spec: TensorSpec) -> Tensor:
        check_limits(tuple(size or 0 for size in spec.shape or ()))
        zeros = zeros_of(spec)
        zero = self._graph.constant(
            zeros.flat[0] if zeros.size else 0, spec.dtype, quant=spec.quant
        )
        return self._graph.broadcast_to(zero, zeros.shape)

    def _input(self, spec: TensorSpec) -> Tensor:
        recorder = self._graph.recorder
        dims = tuple(Unknown() if size is None else size for size in spec.shape or ())
        value = Value(spec.dtype, None if spec.shape is None else dims)
        return recorder.add_tensor(recorder.lowering.with_quant(value, spec.quant))
