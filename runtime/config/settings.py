"""A daemon's options. The command line, the config file and ``embedded`` all take exactly these."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from trilane.runtime.config import validation
from trilane.runtime.config.accelerators import Accelerator
from trilane.runtime.config.import_paths import is_reference
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.channel import MAX_MESSAGE_BYTES
from trilane.runtime.protocol.records import MAX_NAME_CHARS, MAX_TENSORS

KIB, MIB = 2**10, 2**20

PriorityName: TypeAlias = Literal["low", "mid", "high"]

_INLINE_TABLE = re.compile(r"\s*\{.*=.*\}\s*", re.DOTALL)


def _number(description: str, ge: int = 1, le: int = 2**31) -> Meta:
    return Meta(ge=ge, le=le, description=description)


def _text(description: str, metavar: str) -> Meta:
    return Meta(description=description, extra={"metavar": metavar})


class InstalledModel(msgspec.Struct, frozen=True, kw_only=True):
    """An entry of ``[model]``, in its long form. ``source`` is a file or ``package:factory``."""

    source: str
    device: str = "auto"
    max_batch: Annotated[int, Meta(ge=1, le=2**31)] = 1


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Every option of a daemon. Each field becomes a flag, with its description as the help."""

    address: Annotated[str | None, _text("the directory of the sockets", "DIR")] = None
    cores: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="how many cores to use (default: all that affinity and quota allow)"),
    ] = None
    cpus: Annotated[
        str | tuple[int, ...] | None, _text("which cores to use, such as 0,2-3", "LIST")
    ] = None
    cores_per_worker: Annotated[int, _number("cores that one request gets, helpers aside")] = 1
    spread: Annotated[
        bool, Meta(description="a request borrows idle cores, and at HIGH those of LOW work")
    ] = True
    policy: Annotated[
        Literal["fifo", "deadline", "fair"],
        _text("the order within a priority: fifo, deadline, or fair between clients", "ORDER"),
    ] = "fifo"
    power: Annotated[
        Literal["save", "balanced", "boost"],
        _text("save (idle workers exit), balanced, or boost (HIGH workers poll)", "MODE"),
    ] = "balanced"
    low_yields: Annotated[
        bool, Meta(description="LOW work gives way to every other program on the machine")
    ] = True
    drain_ms: Annotated[int, _number("how long open requests may finish after SIGTERM", 0)] = 5000
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        _text("debug, info, warning or error", "LEVEL"),
    ] = "warning"

    model: Annotated[
        dict[str, str | InstalledModel],
        _text(
            'install a model file, package:factory, or {source="...", device="...", max_batch=N}; '
            "may be repeated",
            "NAME=FILE",
        ),
    ] = {}
    accelerator: Annotated[
        dict[str, Accelerator],
        _text(
            'add an accelerator, as gpu={backend="onnxruntime", provider="CUDAExecutionProvider"}; '
            "may be repeated",
            "NAME=TABLE",
        ),
    ] = {}
    backend: Annotated[
        tuple[str, ...], _text("add a device or a custom operator; may be repeated", "MODULE:CLASS")
    ] = ()
    import_path: Annotated[
        tuple[str, ...], _text("a further folder to import code from; may be repeated", "DIR")
    ] = ()
    cache_dir: Annotated[
        str | None, _text("where compiled models go (default: ~/.cache/trilane)", "DIR")
    ] = None
    cache_mb: Annotated[int, _number("MiB of compiled models on disk; 0 for none", 0)] = 2048

    group: Annotated[
        str | int | None, _text("share the daemon with this Unix group's users", "GROUP")
    ] = None
    max_priority: Annotated[
        PriorityName, _text("the highest priority of users who have none of their own", "PRIORITY")
    ] = "high"
    user_priority: Annotated[
        dict[str, PriorityName],
        _text("one user's highest priority; may be repeated", "USER=PRIORITY"),
    ] = {}

    max_clients: Annotated[int, _number("limit on connected clients")] = 512
    max_user_clients: Annotated[
        Annotated[int, Meta(ge=1, le=2**31)] | None,
        Meta(description="limit on one user's clients (default: with a group, half of all)"),
    ] = None
    max_requests: Annotated[int, _number("limit on all open requests of each priority")] = 16384
    max_client_requests: Annotated[
        int, _number("limit on a client's open requests of each priority", le=16384)
    ] = 1024
    max_generators: Annotated[int, _number("limit on all open generators of each priority")] = 64
    max_client_generators: Annotated[
        int, _number("limit on a client's open generators of each priority")
    ] = 32
    max_client_memory_mb: Annotated[int, _number("limit on a client's MiB of segments")] = 4096
    max_client_buffers: Annotated[int, _number("limit on a client's shared segments")] = 1024
    max_client_models: Annotated[int, _number("limit on a client's loaded models")] = 128
    max_client_models_mb: Annotated[int, _number("limit on a client's MiB of models")] = 8192
    max_model_mb: Annotated[int, _number("limit on a model with its external files, in MiB")] = 4096
    max_model_nesting: Annotated[
        int, _number("limit on the depth of graphs within a model's graph", ge=0, le=30)
    ] = 16
    max_tensors: Annotated[
        int, _number("limit on a model's inputs, and on its outputs", le=MAX_TENSORS)
    ] = 256
    max_message_kb: Annotated[
        int, _number("limit on a client's message, in KiB", le=MAX_MESSAGE_BYTES // KIB)
    ] = MAX_MESSAGE_BYTES // KIB

    def installed(self, name: str) -> InstalledModel:
        """Return an entry of ``model`` in its long form."""
        entry = self.model[name]
        return InstalledModel(source=entry) if isinstance(entry, str) else entry

    def __post_init__(self) -> None:
        if self.cores is not None and self.cpus is not None:
            raise ValueError("give cores or cpus, not both")
        for kind, names in (("a model", self.model), ("an accelerator", self.accelerator)):
            for name in names:
                if not 0 < len(name) <= MAX_NAME_CHARS or not name.isprintable():
                    raise ValueError(
                        f"{kind}'s name has 1 to {MAX_NAME_CHARS} printable characters, "
                        f"got {name!r}"
                    )
        for reference in self.backend:
            if not is_reference(reference):
                raise ValueError(f"a backend is given as module:Class, got {reference!r}")


def normalise_keys(given: Mapping[str, object]) -> dict[str, object]:
    """Return the settings by field name. Keys may have hyphens, and three may be plurals."""
    plurals = {f"{key}s": key for key in ("model", "backend", "accelerator")}
    return validation.respell(given, plurals)


def parse_pairs(flag: str, form: str, texts: Iterable[object]) -> dict[str, str]:
    """Parse the values of a repeated flag, each of which reads NAME=VALUE."""
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = str(text).partition("=")
        if not name or not value:
            raise InvalidArgumentError(f"{flag} must be {form}, got {text!r}.")
        if pairs.setdefault(name, value) != value:
            raise InvalidArgumentError(f"{flag} names {name!r} twice.")
    return pairs


def parse_entries(flag: str, form: str, texts: Iterable[object]) -> dict[str, object]:
    """Do as ``parse_pairs``, but read a value such as ``{a=1}`` as a TOML inline table."""
    entries: dict[str, object] = {}
    for name, value in parse_pairs(flag, form, texts).items():
        is_table = _INLINE_TABLE.fullmatch(value) and not os.path.exists(value)
        try:
            entries[name] = tomllib.loads(f"table = {value}")["table"] if is_table else value
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InvalidArgumentError(
                f"{flag} {name}={value:.200} is no TOML table: {str(error).partition(' (at')[0]}. "
                'Write {key="text", other=1}, within single quotes for a shell.'
            ) from None
    return entries


def parse_settings(given: Mapping[str, object]) -> Settings:
    """Check settings from a file, from flags or from Python, and fill in the defaults."""
    return validation.convert(
        {k: _plain(k, value) for k, value in normalise_keys(given).items()}, Settings
    )


def _plain(key: str, value: object) -> object:
    """Turn a value from Python, which may hold paths, classes or functions, into what TOML has."""
    if key in ("backend", "import_path"):
        return [_text_of(item) for item in (value if isinstance(value, list | tuple) else [value])]
    if key in _ENTRIES:
        form, read = _ENTRIES[key]
        if isinstance(value, str | list | tuple):
            value = parse_entries(key, form, [value] if isinstance(value, str) else value)
        if isinstance(value, Mapping):
            return {name: read(name, entry) for name, entry in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _model(name: str, entry: object) -> object:
    if not isinstance(entry, Mapping):
        return _text_of(entry)
    fields = validation.respell(entry, {}, within := f"model.{name}.")
    return validation.convert(_texts_of(fields), InstalledModel, within)


def _accelerator(name: str, entry: object) -> Accelerator:
    if isinstance(entry, Accelerator):
        entry = msgspec.structs.asdict(entry)
    if not isinstance(entry, Mapping):
        raise InvalidArgumentError(
            f"bad setting 'accelerator.{name}': expected a table, got {entry!r:.200}. Write "
            '[accelerator.NAME] in a file, or NAME={backend="...", provider="..."} in a flag.'
        )
    fields = validation.respell(entry, {"delegate": "provider"}, within := f"accelerator.{name}.")
    if isinstance(options := fields.get("options"), Mapping):
        fields["options"] = _texts_of(options)
    accelerator = validation.convert(_texts_of(fields), Accelerator, within)
    accelerator.check(name)
    return accelerator


_ENTRIES = {"model": ("NAME=FILE", _model), "accelerator": ("NAME=TABLE", _accelerator)}
"""The settings whose entries may be tables: the form of their flag, and what reads an entry."""


def _texts_of(table: Mapping[str, object]) -> dict[str, object]:
    return {key: _text_of(value) for key, value in table.items()}


def _text_of(value: object) -> object:
    """Turn a path into a string, and a class or a function into its reference."""
    if not isinstance(value, type | FunctionType):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    reference = f"{value.__module__}:{value.__qualname__}"
    if value.__module__ == "__main__" or not is_reference(reference):
        raise InvalidArgumentError(
            f"the daemon's processes cannot import {value.__qualname__!r}. "
            "Move it to the top level of a module other than the script that is running."
        )
    return reference
