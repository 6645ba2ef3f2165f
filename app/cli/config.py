"""The daemon's config file."""

from __future__ import annotations

import os
import tomllib
from pathlib import Path
from typing import Any

from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.settings import MIB, parse_settings


def read_config(path: str) -> dict[str, Any]:
    """The checked settings in a TOML file. A key may be spelt as its flag is, with hyphens."""
    try:
        settings: dict[str, Any] = {}
        for key, value in _read_toml(path).items():
            if (name := key.replace("-", "_")) in settings:
                raise InvalidArgumentError(f"setting {name!r} is given twice.")
            settings[name] = value
        if address := parse_settings(settings).address:
            folder = Path(os.path.expanduser(path)).parent
            settings["address"] = str(folder / os.path.expanduser(address))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    return settings


def _read_toml(path: str) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(MIB + 1)
        if len(text) > MIB:
            raise InvalidArgumentError("a config file has 1 MiB at most.")
        return tomllib.loads(text)
    except OSError as error:
        raise InvalidArgumentError(f"cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidArgumentError("is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidArgumentError(
            f'is not valid TOML: {error}. A line reads cores = 2 or group = "video".'
        ) from None
