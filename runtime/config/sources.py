"""Where a daemon's settings come from: its config file and its flags."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from msgspec.structs import replace

from trilane.runtime.config.accelerators import Accelerator
from trilane.runtime.config.files import blaming, read_toml, relative_to_file
from trilane.runtime.config.import_paths import is_reference
from trilane.runtime.config.settings import InstalledModel, Settings, normalise_keys, parse_settings
from trilane.runtime.errors import InvalidArgumentError


class Sources(NamedTuple):
    """The path of a config file, if there is one, and the settings that flags give."""

    config: str | None
    flags: dict[str, Any]

    def read(self) -> Settings:
        """Combine the file with the flags, which win over it and add to its lists and tables."""
        flags, stored = dict(self.flags), {} if self.config is None else read_config(self.config)
        if "cores" in flags or "cpus" in flags:
            stored |= {"cores": None, "cpus": None}
        for key in flags.keys() & {"user_priority", "model", "accelerator"}:
            flags[key] = stored.get(key, {}) | flags[key]
        for key in flags.keys() & {"backend", "import_path"}:
            flags[key] = [*flags[key], *stored.get(key, ())]
        return parse_settings(stored | flags)

    def can_be_read_again(self) -> bool:
        """Whether there is a file that another process would find, unlike a pipe or stdin."""
        if self.config is None:
            return False
        path = os.path.abspath(os.path.expanduser(self.config))
        return os.path.isfile(path) and not path.startswith(("/dev/stdin", "/dev/fd/", "/proc/"))


def read_config(path: str) -> dict[str, Any]:
    """Return the checked settings that a TOML file gives.

    Relative paths start at the file's folder. If it names a model or a backend, that folder joins
    ``import_path``.
    """
    with blaming(path):
        given = normalise_keys(read_toml(path))
        settings = parse_settings(given)
        found = {key: getattr(settings, key) for key in given}
        for key in found.keys() & {"address", "cache_dir"}:
            found[key] = found[key] and relative_to_file(path, found[key])
        if settings.model:
            found["model"] = {k: _locate(path, k, source) for k, source in settings.model.items()}
        if tables := settings.accelerator:
            found["accelerator"] = {k: _with_paths(path, table) for k, table in tables.items()}
    folders = [*settings.import_path, *([""] if settings.model or settings.backend else [])]
    return found | (
        {"import_path": [relative_to_file(path, f) for f in folders]} if folders else {}
    )


def _with_paths(config: str, table: Accelerator) -> Accelerator:
    """Resolve an accelerator's paths. A delegate's bare name is left for the linker to find."""
    if table.backend == "litert" and table.provider and "/" in table.provider:
        return replace(table, provider=relative_to_file(config, table.provider))
    return replace(table, library=table.library and relative_to_file(config, table.library))


def _locate(config: str, name: str, entry: str | InstalledModel) -> str | InstalledModel:
    if isinstance(entry, str):
        return _locate_source(config, name, entry)
    return replace(entry, source=_locate_source(config, name, entry.source))


def _locate_source(config: str, name: str, source: str) -> str:
    """Return an installed model's path, or its reference if it is code."""
    if os.path.exists(path := relative_to_file(config, source)):
        return path
    if is_reference(source):
        return source
    raise InvalidArgumentError(
        f"bad setting 'model.{name}': {path!r} does not exist. Give a path from this file's "
        "folder, or package:factory."
    )
