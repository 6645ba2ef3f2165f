"""The backend "core", which runs models on Trilane's own compute core."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from weakref import WeakKeyDictionary

from trilane import workers
from trilane.runtime import VERSION, npubin
from trilane.runtime.errors import (
    InvalidModelError,
    NotSupportedError,
    OperationFailedError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.protocol.records import Variables
from trilane.runtime.reports import Timing
from trilane.runtime.system import pages
from trilane.runtime.tensors import Array, Signature, without_hidden
from trilane.workers.backends.base import Backend, Checkpoint, Executable
from trilane.workers.backends.source import MissingSidecarsError, ModelSource
from trilane.workers.compute.executor.profiler import time_steps
from trilane.workers.compute.executor.runner import Runner
from trilane.workers.compute.formats import compiled_file
from trilane.workers.compute.formats.image import (
    MAGIC,
    NATIVE_MAGIC,
    read_image,
    read_table,
    write_image,
)
from trilane.workers.compute.native.target import host
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS

if TYPE_CHECKING:
    from trilane.workers.compute.ir.graph import IrGraph
    from trilane.workers.compute.native.lowering.selection import Selection

# The parsers are imported in functions, so that what only runs models never loads one.

log = logging.getLogger("trilane")

_NEARLY_ALL = 0.95

_selections: WeakKeyDictionary[ModelSource, Selection] = WeakKeyDictionary()
"""A model that ``is_mostly_native`` has read is not read again to be compiled."""
_objections: WeakKeyDictionary[ModelSource, TrilaneError] = WeakKeyDictionary()
"""Nor is a model that the compute core has refused, or has failed on."""


class CoreExecutable(Runner, Executable):
    """A model on the compute core. ``Runner`` already has most methods of an executable."""

    def profile(
        self, inputs: Sequence[Array], checkpoint: Checkpoint, runs: int
    ) -> Sequence[Sequence[Timing]]:
        return [time_steps(self, inputs, checkpoint) for _ in range(runs)]


class CoreBackend(Backend):
    """Compiles to machine code, or to a portable image where the host can have none."""

    name = "core"
    formats = "onnx", "tflite", "graph", "npubin"

    def version(self) -> str:
        operators = sorted(f"{name} {kind.version}" for name, kind in CUSTOM_OPERATORS.items())
        target = host().target
        return ", ".join(
            [f"{VERSION}+{_fingerprint()}", target.name if target else "numpy", *operators]
        )

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        with _judging(source):
            target = host().target
            if target is None:
                return write_portable(source, image)
            program = _selection(source).compile(target)
            del _selections[source]
            write_image(program, image, consume=True)
            return program.declared

    def open(self, image: memoryview, threads: int) -> Executable:
        program = read_image(image)
        executable = CoreExecutable(program, threads)
        executable.hidden_specs = program.signature.inputs[len(program.declared.inputs) :]
        return executable

    def describe_variables(self, image: memoryview) -> Variables | None:
        return read_table(image, MAGIC, NATIVE_MAGIC)[1].variables


def preload_compiler() -> None:
    """Do once, in the fork server, the imports and checks that every compilation needs.

    LLVM is left to the compilers that need it, since the fork server would keep its memory.
    """
    from trilane.workers.compute.importers import from_image, listing, reading  # noqa: F401
    from trilane.workers.compute.native.lowering import coverage  # noqa: F401

    _fingerprint()
    host()


def write_portable(source: ModelSource, image: BinaryIO) -> Signature:
    """Write an image that holds only a graph and its weights, and so suits any machine."""
    from trilane.workers.compute.ir.lower import lower

    program = lower(_optimised(source))
    write_image(program, image)
    return program.declared


def is_mostly_native(source: ModelSource) -> bool:
    """Whether the compute core can run a model with nearly all its arithmetic as native code."""
    from trilane.workers.compute.native.lowering.coverage import native_share

    with contextlib.suppress(NotSupportedError, InvalidModelError), _judging(source):
        return host().target is not None and native_share(_selection(source)) >= _NEARLY_ALL
    return False


def carries_variables(source: ModelSource) -> bool:
    """Whether the compute core can run a model, and has hidden variables to carry in a session."""
    with contextlib.suppress(NotSupportedError, InvalidModelError), _judging(source):
        variables = _selection(source).graph.variables
        return bool(variables and variables.hidden)
    return False


def objection(source: ModelSource) -> TrilaneError | None:
    """Return the error that has ended the compute core's work on a model, if one has."""
    return _objections.get(source)


def keep_away(source: ModelSource, crash: str) -> None:
    """Have the compute core refuse a model on which it has ended another compiler."""
    if source not in _objections:
        reason = f"the compiler {crash} on the device 'core'."
        log.error("trilane: %s The model goes to another device, if one runs it.", reason)
        _object(source, OperationFailedError(reason))


def _object(source: ModelSource, reason: TrilaneError) -> None:
    _objections[source] = copy.copy(reason)  # A copy has no traceback, which would hold the model.
    _selections.pop(source, None)


@contextlib.contextmanager
def _judging(source: ModelSource) -> Iterator[None]:
    """Wrap the compute core's work on a model, and remember the error that ends it.

    A fault of the core's own is logged and becomes a ``TrilaneError``, so that another device can
    still get the model.
    """
    if source not in _objections:
        try:
            yield
            return
        except MissingSidecarsError:
            raise
        except Exception as error:
            _object(source, _explained(error))
    raise copy.copy(_objections[source])


def _explained(error: Exception) -> TrilaneError:
    if isinstance(error, TrilaneError):
        return error
    if pages.is_shortage(error):
        return ResourceExhaustedError(f"the daemon ran out of memory. {error}".strip())
    log.error("trilane: the compute core failed on a model", exc_info=error)
    return OperationFailedError(f"the compute core raised {type(error).__name__}: {error}")


def _selection(source: ModelSource) -> Selection:
    from trilane.workers.compute.native.lowering.selection import Selection

    if source not in _selections:
        _selections[source] = Selection(_optimised(source))
    return _selections[source]


def _optimised(source: ModelSource) -> IrGraph:
    from trilane.workers.compute import passes
    from trilane.workers.compute.importers.from_image import import_image

    if source.format == "npubin":
        return import_image(compiled_file.image_of(npubin.read(source.data)))
    return passes.optimise(_read(source))


def common_signature(source: ModelSource) -> Signature | None:
    """Return the signature that the compute core gives a model, or ``None`` if it cannot run it.

    Other backends adopt it, so that a model looks the same wherever it lands. The core's errors do
    not bind them.
    """
    from trilane.workers.compute import passes
    from trilane.workers.compute.ir.lower import signature_of

    with contextlib.suppress(TrilaneError), _judging(source):
        graph = passes.refine_shapes(_read(source))
        return without_hidden(signature_of(graph), graph.variables)
    return None


def _read(source: ModelSource) -> IrGraph:
    from trilane.workers.compute.importers import reading

    try:
        return reading.read_model(source.data, source.sidecars, source.max_nesting)
    except reading.NeedsFilesError as error:
        raise MissingSidecarsError(error.args) from None


@cache
def _fingerprint() -> str:
    """Hash the code that writes and reads images, which a version number does not pin down."""
    import blake3

    files = sorted(Path(workers.__path__[0]).rglob("*.py"))
    return blake3.blake3(b"".join(map(Path.read_bytes, files))).hexdigest(4)
