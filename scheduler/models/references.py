"""The kinds of reference that only the registry and a reload tell apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from trilane.runtime.protocol.client import Use
from trilane.runtime.protocol.records import ConversionSpecs, Failure, Spec
from trilane.runtime.system.shm import Fd
from trilane.scheduler.state import ModelRef

Conversions: TypeAlias = tuple[ConversionSpecs, ConversionSpecs]
Tensors: TypeAlias = tuple[tuple[Spec, ...], tuple[Spec, ...]]


@dataclass(eq=False, slots=True, kw_only=True)
class OperatorRef(ModelRef):
    """The operator's reference to a model, or to a task whose result is an ``answer``.

    ``on_change`` is called once it is compiled, answered or has failed, and after its warm-up.
    """

    on_change: Callable[[], None]
    failure: Failure | None = None
    answer: Fd | None = None
    is_warming: bool = False
    is_cold: bool = False
    """Whether its warm-up was given up for want of a core."""

    @property
    def is_busy(self) -> bool:
        return not self.closed and (self.model.compiled is None or self.is_warming)


@dataclass(eq=False, slots=True, kw_only=True)
class InstalledRef(ModelRef):
    """A client's reference to one version of an installed model.

    Its model never changes once it is compiled. A reload puts a new reference in its place, under
    the same id, so the old one lasts as long as the requests that were open. A *pin* is one that a
    reload leaves alone.
    """

    use: Use
    unapplied: Conversions | None = None
    """Its conversions, while it is still on the model as that was installed."""
    tensors: Tensors | None = None
    """The inputs and outputs that its client has been told of."""
    is_pin: bool = False
    is_outdated: bool = False
    """Whether it cannot follow the installed model, which has other tensors or is gone."""

    @property
    def is_vacant(self) -> bool:
        """Whether its model was removed. It is then closed, and keeps the id for its return."""
        return self.tensors is not None and self.model.compiled is None

    @property
    def follows(self) -> bool:
        """Whether a reload sees to it: it is no pin, and has been neither unloaded nor replaced."""
        is_listed = self.client is not None and self.client.models.get(self.id) is self
        return is_listed and not self.is_pin and (self.is_vacant or not self.closed)

    def moved_tensor(self, tensors: Tensors) -> str | None:
        """Name a tensor that had another position before a restart, as its client knows it."""
        for names, specs in zip(self.use.known_names, tensors, strict=True):
            known = set(names)
            for name, spec in zip(names, specs, strict=False):
                if spec.name != name and spec.name in known:
                    return spec.name
        return None


def conversions_of(use: Use) -> Conversions | None:
    conversions = use.input_conversions, use.output_conversions
    return conversions if any(conversions) else None
