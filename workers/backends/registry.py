"""The backends by name, and the plug-ins that add backends and operators."""

from __future__ import annotations

import numbers
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points

from msgspec.structs import replace

from trilane.runtime.config.accelerators import ENGINES, MAX_SLOTS, Accelerator
from trilane.runtime.errors import NotSupportedError
from trilane.workers.backends import factory_code, function
from trilane.workers.backends.base import Backend, Executable
from trilane.workers.backends.core import CoreBackend
from trilane.workers.backends.litert import LiteRtBackend
from trilane.workers.backends.litert_delegate import DelegateBackend
from trilane.workers.backends.onnx_runtime.backend import OnnxRuntimeBackend, ProviderBackend
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS, CustomOperator

ENTRY_POINT_GROUP = "trilane.backends"


class Registry:
    """The built-in backends, the plug-ins from the settings and entry points, and the accelerators.

    A plug-in that cannot be loaded harms no other. It is listed in ``broken``, with the cause.
    """

    def __init__(self, references: Sequence[str], tables: Mapping[str, Accelerator] = {}) -> None:
        built_in = CoreBackend(), OnnxRuntimeBackend(), LiteRtBackend()
        self.backends: dict[str, Backend] = {backend.name: backend for backend in built_in}
        self.broken: dict[str, str] = {}
        self.tables: dict[str, Accelerator] = {}
        """The table of each accelerator. A plug-in that has slots and no table gets a plain one."""
        self.bad_tables: list[str] = []
        """What is wrong with each table that could not be applied."""
        self._plug_ins: dict[str, type[Backend]] = {}
        found = sorted(f"{e.module}:{e.attr}" for e in entry_points(group=ENTRY_POINT_GROUP))
        before = set(sys.modules)
        for reference in dict.fromkeys([*references, *found]):
            try:
                self._add(pkgutil.resolve_name(reference))
            except (Exception, SystemExit) as error:
                self.broken[reference] = f"{type(error).__name__}: {error}"
        own_slots = self.accelerators
        for name, table in tables.items():
            slots = table.slots or own_slots.get(table.backend, 1)
            try:
                self._add_accelerator(name, replace(table, slots=slots))
            except (Exception, SystemExit) as error:
                self.bad_tables.append(f"bad setting 'accelerator.{name}': {error}")
        self.imported = sys.modules.keys() - before
        """The modules that the plug-ins have brought."""

    @property
    def accelerators(self) -> dict[str, int]:
        """The number of slots of each backend that has some."""
        return {name: table.slots or 1 for name, table in self.tables.items()}

    @property
    def on_cores(self) -> list[Backend]:
        return [backend for name, backend in self.backends.items() if name not in self.tables]

    def find(self, device: str) -> Backend:
        if device not in self.backends:
            names = ", ".join(map(repr, ["auto", *self.backends]))
            raise NotSupportedError(
                f"there is no device {device!r}; the daemon has {names}.{self._failed()}"
            )
        return self.backends[device]

    def open(self, device: str, image: memoryview, threads: int) -> Executable:
        if device == function.DEVICE:
            return function.PythonModel(factory_code.open_image(image))
        return self.find(device).open(image, threads)

    def _add(self, plug_in: object) -> None:
        if not isinstance(plug_in, type) or not issubclass(plug_in, Backend | CustomOperator):
            raise TypeError("it is no subclass of trilane.backend's Backend or CustomOperator")
        if issubclass(plug_in, CustomOperator):
            name = plug_in.full_name()
            if CUSTOM_OPERATORS.setdefault(name, plug_in) is not plug_in:
                raise ValueError(f"there is a custom operator {name!r} already")
        elif type(self.backends.get(plug_in.name)) is not plug_in:
            if plug_in.name in ("auto", function.DEVICE, *self.backends):
                raise ValueError(f"the name {plug_in.name!r} is taken")
            backend = plug_in()
            if slots := _slots_of(backend):
                self.tables[plug_in.name] = Accelerator(backend=plug_in.name, slots=slots)
            self.backends[plug_in.name], self._plug_ins[plug_in.name] = backend, plug_in

    def _add_accelerator(self, name: str, table: Accelerator) -> None:
        if table.backend not in (known := (*ENGINES, *self._plug_ins)):
            raise ValueError(
                f"there is no backend {table.backend!r}; the daemon has "
                f"{', '.join(map(repr, known))}.{self._failed()} Add its plug-in with --backend."
            )
        if name in self.backends and name != table.backend:
            raise ValueError(f"the name {name!r} is another backend's. Choose another name.")
        backend = self._new_backend(name, table)
        slots = table.slots if isinstance(backend.slots, int | None) else None
        given = {"name": name, "slots": slots, "provider": table.provider, "options": table.options}
        for key, value in given.items():
            if value:  # Otherwise a plug-in keeps what it has under that name.
                setattr(backend, key, value)
        self.backends[name], self.tables[name] = backend, table

    def _new_backend(self, name: str, table: Accelerator) -> Backend:
        if table.backend == "onnxruntime":
            return ProviderBackend(name, table)
        if table.backend == "litert":
            return DelegateBackend(table)
        return self.backends[name] if name == table.backend else self._plug_ins[table.backend]()

    def _failed(self) -> str:
        return f" Of its plug-ins, {', '.join(self.broken)} failed." if self.broken else ""


def _slots_of(backend: Backend) -> int | None:
    """Check a plug-in's ``slots``. A list or a method of that name is its own affair."""
    slots: object = backend.slots
    if not isinstance(slots, numbers.Number | str):
        return None
    if (
        not isinstance(slots, bool)
        and isinstance(slots, numbers.Integral)
        and 1 <= int(slots) <= MAX_SLOTS
    ):
        return int(slots)
    raise ValueError(f"its slots must be None or an integer from 1 to {MAX_SLOTS}, got {slots!r}")
