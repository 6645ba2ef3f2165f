"""The daemon's config file."""

from __future__ import annotations

import os
from typing import Any

from trilane.cli.files import blaming, read_toml, relative_to_file
from trilane.runtime.config.import_paths import is_reference
from trilane.runtime.config.settings import normalise_keys, parse_settings
from trilane.runtime.errors import InvalidArgumentError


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
    folders = [*settings.import_path, *([""] if settings.model or settings.backend else [])]
    return found | (
        {"import_path": [relative_to_file(path, f) for f in folders]} if folders else {}
    )


def _locate(config: str, name: str, source: str) -> str:
    """Return an installed model's path, or its reference if it is code."""
    if os.path.exists(path := relative_to_file(config, source)):
        return path
    if is_reference(source):
        return source
    raise InvalidArgumentError(
        f"bad setting 'model.{name}': {path!r} does not exist. Give a path from this file's "
        "folder, or package:factory."
    )
