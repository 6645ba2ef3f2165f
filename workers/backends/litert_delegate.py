"""An accelerator that LiteRT reaches through an external delegate."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from trilane.runtime.config.accelerators import Accelerator
from trilane.runtime.errors import NotSupportedError
from trilane.runtime.system import shm
from trilane.workers.backends import placement
from trilane.workers.backends.litert import LiteRtBackend, new_interpreter
from trilane.workers.backends.litert_usage import Usage
from trilane.workers.backends.native_log import captured_stderr
from trilane.workers.backends.source import ModelSource
from trilane.workers.backends.versions import check_version

_DELEGATED = "DELEGATE"


class _NotCreatedError(NotSupportedError):
    """The library has loaded, but gives no delegate."""


class DelegateBackend(LiteRtBackend):
    """LiteRT with one delegate. Its default one is left out, since that would hide what is left."""

    type = "accelerator"

    def __init__(self, table: Accelerator) -> None:
        self._table, self._library = table, os.path.expanduser(table.provider or "")

    def version(self) -> str:
        check_version("litert", version := super().version())
        try:
            ctypes.CDLL(self._library)["tflite_plugin_create_delegate"]
        except (OSError, AttributeError) as error:
            raise placement.MissingProviderError(
                f"its delegate cannot be loaded ({error}). Install that library for the daemon, or "
                "give an external delegate's path as `provider`."
            ) from None
        return version

    def allocated_shapes(self, source: ModelSource, usage: Usage) -> dict[int, list[int]]:
        try:
            return super().allocated_shapes(source, usage)
        except _NotCreatedError:  # A worker may hold the device. It makes the check when it opens.
            return {}

    def interpreter(self, model: bytes | shm.Fd, threads: int) -> Any:
        from ai_edge_litert.interpreter import OpResolverType

        options = {
            "experimental_delegates": [self._new_delegate()],
            "experimental_op_resolver_type": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        }
        try:
            with captured_stderr() as logged:
                interpreter = new_interpreter(model, threads, **options)
        except (ValueError, RuntimeError) as error:
            cause = _one_line(str(error), *logged)
            raise NotSupportedError(f"the accelerator {self.name!r} refuses it: {cause}") from None
        self.check_placement(interpreter)
        return interpreter

    def _new_delegate(self) -> Any:
        from ai_edge_litert.interpreter import Delegate

        try:
            with captured_stderr() as logged:
                return Delegate(self._library, self._table.options_as_text())
        except ValueError as error:
            cause = _one_line(str(error), *logged).rstrip(".") or "it gives no reason"
            raise _NotCreatedError(
                f"the accelerator {self.name!r} ({self._library}) fails to start: {cause}. Check "
                "its options, and that the device is there and no other process holds it."
            ) from None

    def check_placement(self, interpreter: Any) -> None:
        nodes = _nodes(interpreter)
        given = (x["index"] for x in interpreter.get_input_details())
        originals = [node for node in nodes if node.operator != _DELEGATED]
        allowed = placement.shape_nodes(originals, given)
        running = _running(nodes, [x["index"] for x in interpreter.get_output_details()])
        left = {x.name: x.operator for x in running if x.operator != _DELEGATED}
        left = {name: operator for name, operator in left.items() if name not in allowed}
        placement.check(self.name, self._table, takes_any=len(originals) < len(nodes), left=left)


def _nodes(interpreter: Any) -> list[placement.Node]:
    """List the file's nodes, and then those that the delegate has put in the place of some."""
    names = {tensor["index"]: tensor["name"] for tensor in interpreter.get_tensor_details()}
    nodes = []
    for node in interpreter._get_ops_details():  # noqa: SLF001  (LiteRT has no public form of it.)
        inputs, outputs = node["inputs"].tolist(), node["outputs"].tolist()
        name = (names.get(outputs[0]) or f"tensor {outputs[0]}") if outputs else f"#{node['index']}"
        nodes.append(placement.Node(name, node["op_name"], inputs, outputs))
    return nodes


def _running(nodes: list[placement.Node], outputs: list[Any]) -> list[placement.Node]:
    """Find the nodes that compute the outputs. Of two that make a tensor, the delegate's does."""
    makers = {tensor: index for index, node in enumerate(nodes) for tensor in node.outputs}
    found, pending = set(), list(outputs)
    while pending:
        if (index := makers.pop(pending.pop(), None)) is not None:
            found.add(index)
            pending += nodes[index].inputs
    return [nodes[index] for index in sorted(found)]


def _one_line(*texts: str) -> str:
    return " ".join(" ".join(texts).split())[:2000]
