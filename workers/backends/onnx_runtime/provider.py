"""Making sessions on an accelerator's execution provider, which must really run the model."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trilane.runtime.config.accelerators import Accelerator
from trilane.runtime.errors import NotSupportedError, ResourceExhaustedError
from trilane.runtime.system import pages
from trilane.workers.backends import placement
from trilane.workers.backends.native_log import captured_stderr
from trilane.workers.backends.onnx_runtime import engine, libraries
from trilane.workers.backends.onnx_runtime.image import SHAPE_NODES

_LOG_PREFIX = re.compile(
    r"\x1b\[[\d;]*m|\d{4}-\S+ \S+ \[[A-Z]:[^\]]*\]|\[ONNXRuntimeError\] : \d+ : \w+ : "
)


@dataclass(frozen=True)
class Provider:
    """The execution provider of the accelerator ``name``."""

    name: str
    table: Accelerator

    @property
    def is_cpu(self) -> bool:
        return self.table.provider == engine.CPU

    def new_session(self, graph: bytes, options: Any, weights: memoryview) -> Any:
        """Do as ``engine.new_session``, but raise if the model would stay on the CPU."""
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if not self.is_cpu:
            # Sharing the CPU's arena also shares the provider's allocator, with which WebGPU
            # computes wrong results. No trim would reach an arena of the session's own.
            options.add_session_config_entry("session.use_env_allocators", "0")
            options.enable_cpu_mem_arena = False
        device, given = libraries.find_device(self.table), self.table.options_as_text()
        try:
            with _logged_warnings() as logged:
                if device is not None:
                    rest = {k: v for k, v in given.items() if k not in libraries.CHOOSING_OPTIONS}
                    options.add_provider_for_devices([device], rest)
                built_in = [(self.table.provider, given)] if device is None else []
                session = engine.new_session(graph, options, weights, built_in)
        except Exception as error:
            kind = ResourceExhaustedError if pages.is_shortage(error) else NotSupportedError
            raise kind(self._failure("cannot load it", [str(error), *logged])) from None
        if not self.is_cpu:
            if session.get_providers() == [engine.CPU]:  # The engine has only logged why.
                raise NotSupportedError(self._failure("fails to start", logged))
            self._check_placement(session)
        return session

    def _failure(self, what: str, lines: list[str]) -> str:
        causes = (engine.cause(_LOG_PREFIX.sub("", line)).rstrip(".") for line in lines)
        cause = ". ".join(dict.fromkeys(filter(None, causes)))[:2000] or "it gives no reason"
        return f"the accelerator {self.name!r} ({self.table.provider}) {what}: {cause}."

    def _check_placement(self, session: Any) -> None:
        parts = session.get_provider_graph_assignment_info()
        allowed = set(json.loads(session.get_modelmeta().custom_metadata_map[SHAPE_NODES]))
        on_cpu = (node for x in parts if x.ep_name == engine.CPU for node in x.get_nodes())
        left = {
            node.name: node.op_type
            for node in on_cpu
            if node.name not in allowed and node.op_type not in ("Shape", "Size")
        }
        takes_any = any(part.ep_name != engine.CPU for part in parts)
        placement.check(self.name, self.table, takes_any=takes_any, left=left)


@contextlib.contextmanager
def _logged_warnings() -> Iterator[list[str]]:
    """Collect the warnings of the engine's own logger, which is otherwise silent."""
    engine.module().set_default_logger_severity(engine.WARNING)
    try:
        with captured_stderr() as lines:
            yield lines
    finally:
        engine.module().set_default_logger_severity(engine.FATAL)
