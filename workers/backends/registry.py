"""The backends by name, and the plug-ins that add backends and operators."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points

from trilane.runtime.errors import NotSupportedError
from trilane.workers.backends import factory_code, function
from trilane.workers.backends.base import Backend, Executable
from trilane.workers.backends.core import CoreBackend
from trilane.workers.backends.litert import LiteRtBackend
from trilane.workers.backends.onnx_runtime.backend import OnnxRuntimeBackend
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS, CustomOperator

ENTRY_POINT_GROUP = "trilane.backends"


class Registry:
    """The built-in backends, and the plug-ins from the settings and from entry points.

    A plug-in that cannot be loaded harms no other. It is listed in ``broken``, with the cause.
    """

    def __init__(self, references: Sequence[str]) -> None:
        built_in = CoreBackend(), OnnxRuntimeBackend(), LiteRtBackend()
        self.backends: dict[str, Backend] = {backend.name: backend for backend in built_in}
        self.broken: dict[str, str] = {}
        found = sorted(f"{e.module}:{e.attr}" for e in entry_points(group=ENTRY_POINT_GROUP))
        before = set(sys.modules)
        for reference in dict.fromkeys([*references, *found]):
            try:
                self._add(pkgutil.resolve_name(reference))
            except (Exception, SystemExit) as error:
                self.broken[reference] = f"{type(error).__name__}: {error}"
        self.imported = sys.modules.keys() - before
        """The modules that the plug-ins have brought."""

    @property
    def accelerators(self) -> dict[str, int]:
        """The number of slots of each backend that has some."""
        return {name: backend.slots for name, backend in self.backends.items() if backend.slots}

    def find(self, device: str) -> Backend:
        if device not in self.backends:
            names = ", ".join(map(repr, ["auto", *self.backends]))
            broken = f" Of its plug-ins, {', '.join(self.broken)} failed." if self.broken else ""
            raise NotSupportedError(
                f"there is no device {device!r}; the daemon has {names}.{broken}"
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
            self.backends[plug_in.name] = plug_in()
