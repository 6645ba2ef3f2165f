"""A compiler process. It does one task and exits; most tasks turn a model file into an image."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from trilane.runtime import model_files
from trilane.runtime.config.import_paths import refers_to_code
from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.config.sources import Sources
from trilane.runtime.errors import (
    InvalidArgumentError,
    InvalidModelError,
    NotSupportedError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.protocol import worker as messages
from trilane.runtime.protocol.channel import Channel, encode
from trilane.runtime.protocol.client import Load, QueryDevices, QueryResult, QuerySupport
from trilane.runtime.protocol.records import ConversionSpecs, Failure
from trilane.runtime.protocol.worker import Compiled, NotCompiled
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import EDGE_DTYPES, Signature, signature_from_wire, to_wire
from trilane.workers.backends import core, function
from trilane.workers.backends.base import Backend
from trilane.workers.backends.registry import Registry
from trilane.workers.backends.source import MissingSidecarsError, ModelSource, unpack
from trilane.workers.compilation import backend_choice, cache_keys, devices, factories
from trilane.workers.compilation.cache import Cache, Image
from trilane.workers.compilation.notes import encoded_notes
from trilane.workers.conversion.signature import apply_conversions
from trilane.workers.errors import failure_of

# These limits end a parser that a damaged file makes loop or allocate without end.
MAX_CPU_SECONDS = 600
BASE_BYTES, BYTES_PER_MODEL_BYTE = 4 * 2**30, 16


class _BrokerGoneError(Exception):
    """The broker hung up. A backend's own ``EOFError`` or ``ConnectionError`` is not this."""


class Compiler:
    """Does one task for the broker: a load, a query, or a step of a start or a reload."""

    def __init__(
        self,
        broker: Channel[messages.Task | messages.Proceed],
        settings: Settings,
        registry: Registry,
    ) -> None:
        self._broker, self._settings, self._registry = broker, settings, registry
        self._cache = Cache(settings)

    def serve(self) -> None:
        """Receive one task, and send its result or its failure."""
        task, fd = self._broker.receive()
        assert not isinstance(task, messages.Proceed)
        try:
            result, fd = self._do(task, fd)
        except _BrokerGoneError:
            return
        except MissingSidecarsError as missing:
            error = InvalidModelError(
                f"its weights are in other files, such as {missing.names[0]!r}. "
                "Load it by its path, with those files beside it."
            )
            result, fd = NotCompiled(Failure.of(error), missing.names), None
        except Exception as error:
            result, fd = NotCompiled(failure_of(error)), None
        try:
            packet = encode(result)
        except TrilaneError as error:
            packet, fd = encode(NotCompiled(Failure.of(error))), None
        self._broker.send_packet(packet, fd)

    def _do(self, task: messages.Task, fd: Fd | None) -> tuple[messages.CompileResult, Fd | None]:
        match task:
            case Load():
                assert fd is not None
                return self._load(model_files.Snapshot(fd, task.size, task.external_files), task)
            case messages.Install():
                return self._install(task)
            case messages.Convert():
                assert fd is not None
                return _convert(task), fd
            case messages.ReadSettings():
                return _query_result(0, Sources(os.fsdecode(task.config), task.flags).read())
            case QuerySupport():
                assert fd is not None
                source = self._open(model_files.Snapshot(fd, task.size, task.external_files))
                verdicts = backend_choice.support_by_node(self._registry, task.device, source)
                return _query_result(task.model, verdicts)
            case QueryDevices():
                return _query_result(task.model, devices.describe_all(self._registry))
            case messages.CheckPlugins():
                self._check_plugins()
                return _query_result(0, None)

    def _check_plugins(self) -> None:
        for reference in self._settings.backend:
            if cause := self._registry.broken.get(reference):
                raise InvalidArgumentError(f"cannot load the backend {reference}: {cause}.")
        if self._registry.bad_tables:
            raise InvalidArgumentError(self._registry.bad_tables[0])

    def _open(self, snapshot: model_files.Snapshot, signature: str | None = None) -> ModelSource:
        """Limit this process's time and memory by the model's size, and map the model."""
        _limit(resource.RLIMIT_CPU, MAX_CPU_SECONDS)
        size = os.fstat(snapshot.fd.number).st_size
        _limit(resource.RLIMIT_DATA, BASE_BYTES + BYTES_PER_MODEL_BYTE * size)
        return unpack(snapshot, self._settings.max_model_nesting, signature)

    def _install(self, install: messages.Install) -> tuple[Compiled, Fd]:
        """Compile a model from the settings, which is a path or a reference to a factory."""
        given, load = install.source, Load(0, "", install.device, (), 0, ())
        if refers_to_code(given):
            if install.device not in ("auto", function.DEVICE):
                raise InvalidArgumentError(
                    f"a factory runs on the device 'python', and not on {install.device!r}. "
                    "Remove `device`, or give a model file as `source`."
                )
            search_path = _search_path(self._settings.import_path, install.import_path)
            key, image = factories.install(given, search_path, self._registry.imported)
            _check_types(image.signature)
            return self._describe(key, function.DEVICE, image, load)
        path, max_bytes = Path(os.path.expanduser(given)), self._settings.max_model_mb * MIB
        snapshot = model_files.snapshot(path, path, max_bytes)
        try:
            return self._load(snapshot, load)
        except MissingSidecarsError as missing:
            snapshot = model_files.with_external_files(snapshot, path, missing.names, max_bytes)
        return self._load(snapshot, load)

    def _load(self, snapshot: model_files.Snapshot, load: Load) -> tuple[Compiled, Fd]:
        source = self._open(snapshot, load.signature)
        content = cache_keys.content_key(source)
        attempt = partial(self._load_on, source, content, load)
        suits_core = partial(self._suits_core, source, content, load)
        return backend_choice.on_best_backend(
            self._registry, load.device, source, attempt, suits_core
        )

    def _suits_core(self, source: ModelSource, content: bytes, load: Load) -> bool:
        """Whether the model belongs on the compute core.

        The answer is cached as an image of one byte, so that a cached model is never parsed.
        """
        key = cache_keys.key_of(content, "belongs on core", self._registry.find("core").version())
        if found := self._cache.find(key):
            return bool(shm.map_frozen(found.file)[0])
        _refuse_if_lookup(load)
        answer = backend_choice.belongs_on_core(source)
        file = shm.frozen_copy("answer", bytes([answer]))
        self._cache.store(key, Image(file, 1, Signature((), ())))
        return answer

    def _load_on(
        self, source: ModelSource, content: bytes, load: Load, backend: Backend, version: str
    ) -> tuple[Compiled, Fd]:
        """Get the model's image for one backend, from the cache or by compiling it.

        The broker is offered the key first. If it has that model already, it kills this process.
        """
        # Every backend takes its signatures from the compute core, so that version counts too.
        core_version = self._registry.find("core").version()
        table = cache_keys.accelerator_facts(self._registry.tables.get(backend.name))
        image_key = cache_keys.key_of(
            content, backend.name, version, core_version, cache_keys.processor(), *table
        )
        key = cache_keys.key_of(image_key, load.input_conversions, load.output_conversions)
        try:
            self._broker.send(messages.Offer(key, backend.name))
            answer, _ = self._broker.receive()
        except (EOFError, ConnectionError):
            raise _BrokerGoneError from None
        if isinstance(answer, messages.Proceed) and answer.core_crash:
            core.keep_away(source, answer.core_crash)
        image = self._cache.find(image_key) if backend.caches else None
        if image is None:
            _refuse_if_lookup(load)
            image = _compile(backend, source)
            if backend.caches:
                self._cache.store(image_key, image)
        return self._describe(key, backend.name, image, load)

    def _describe(self, key: bytes, device: str, image: Image, load: Load) -> tuple[Compiled, Fd]:
        """Check the model's signature, apply the caller's conversions, and make the answer."""
        signature, limit = image.signature, self._settings.max_tensors
        for side, specs in zip(signature._fields, signature, strict=True):
            if len(specs) > limit:
                raise ResourceExhaustedError(
                    f"it has {len(specs)} {side}, over the daemon's max_tensors of {limit}."
                )
        inputs, outputs = (tuple(map(to_wire, specs)) for specs in signature)
        compiled = Compiled(key, device, image.size, inputs, outputs, None)
        compiled = _with_conversions(compiled, load.input_conversions, load.output_conversions)
        if image.notes:
            with contextlib.suppress(ConnectionError):  # Sending the result will find that out.
                self._broker.send(messages.Noted(), shm.frozen_copy("notes", image.notes))
        return compiled, image.file


def _search_path(at_start: Sequence[str], now: Sequence[str]) -> list[str]:
    """Return ``sys.path`` with the ``import_path`` of now, in place of that of the start."""
    found = sys.path[::-1]
    for folder in map(os.path.expanduser, at_start):
        if folder in found:
            found.remove(folder)
    return [*reversed(found), *map(os.path.expanduser, now)]


def _convert(task: messages.Convert) -> Compiled:
    """Put conversions around a model that has none. If they change nothing, it is the same one."""
    model, conversions = task.compiled, (task.input_conversions, task.output_conversions)
    if not model.outputs:
        raise InvalidArgumentError(
            "it declares no tensors, so there are none for input_info or output_info to convert."
        )
    converted = _with_conversions(model, *conversions)
    if converted != model:
        converted.key = cache_keys.key_of(model.key, conversions)
    return converted


def _with_conversions(
    model: Compiled, for_inputs: ConversionSpecs, for_outputs: ConversionSpecs
) -> Compiled:
    signature = signature_from_wire(model.inputs, model.outputs)
    inputs = apply_conversions("input", signature.inputs, for_inputs)
    outputs = apply_conversions("output", signature.outputs, for_outputs)
    callers = tuple(map(to_wire, inputs.callers)), tuple(map(to_wire, outputs.callers))
    own = tuple(map(to_wire, inputs.own)), tuple(map(to_wire, outputs.own))
    converted = msgspec.structs.replace(model, inputs=callers[0], outputs=callers[1])
    if any(scalings := inputs.scalings + outputs.scalings) or own != callers:
        converted.own, converted.scalings = own, scalings
    return converted


def _refuse_if_lookup(load: Load) -> None:
    """Refuse to parse for an ``if_known`` load, whose file may have changed since its hashing."""
    if load.if_known:
        raise InvalidArgumentError("the daemon does not know this model.")


def _limit(kind: int, amount: int) -> None:
    """Lower a soft resource limit, unless it is lower already."""
    present, limit = resource.getrlimit(kind)
    if present == resource.RLIM_INFINITY or present > amount:
        resource.setrlimit(kind, (amount, limit))


def _query_result(model_id: int, answer: object) -> tuple[QueryResult, Fd]:
    return QueryResult(model_id), shm.frozen_copy("answer", msgspec.msgpack.encode(answer))


def _compile(backend: Backend, source: ModelSource) -> Image:
    with shm.frozen_file("image") as (fd, file):
        signature = backend.compile(source, file)
    _check_types(signature)
    size = shm.sealed_size(fd)
    variables = backend.describe_variables(shm.map_frozen(fd)[:size])
    return Image(fd, size, signature, encoded_notes(source.data, variables))


def _check_types(signature: Signature) -> None:
    for spec in (*signature.inputs, *signature.outputs):
        if spec.dtype not in EDGE_DTYPES.values() and not spec.element:
            remedy = " For strings, declare str or bytes." if spec.dtype.kind == "O" else ""
            raise NotSupportedError(f"{spec.name!r} has the unsupported type {spec.dtype}.{remedy}")
