"""Finding an execution provider: in onnxruntime itself, or in a plug-in library."""

from __future__ import annotations

import importlib
import os
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

from trilane.runtime.config.accelerators import Accelerator
from trilane.workers.backends.onnx_runtime import engine
from trilane.workers.backends.placement import MissingProviderError

CHOOSING_OPTIONS = "device_type", "device_id"
"""The options that choose a plug-in provider's device. The provider does not get them."""


def find_device(table: Accelerator) -> Any:
    """Return the ``OrtEpDevice`` that a table means, or ``None`` if its provider is built in."""
    ort, provider = engine.module(), table.provider or ""
    family = provider.partition(".")[0]  # One library also offers variants, such as NAME.AUTO.
    if library := table.library or _installed()[0].get(family):
        _register(family, os.path.abspath(os.path.expanduser(library)))
        return _choose(provider, table.options_as_text(), ort.get_ep_devices())
    if provider not in ort.get_available_providers():
        libraries, failures = _installed()
        names = ", ".join(dict.fromkeys([*ort.get_available_providers(), *libraries]))
        raise MissingProviderError(
            f"its provider {provider} is missing; onnxruntime has {names}.{failures} Install a "
            "build of onnxruntime or a plug-in package that has it, or give its `library`."
        )
    return None


@cache
def _installed() -> tuple[dict[str, str], str]:
    """Return the library of each provider of the installed packages, and say which ones failed."""
    libraries: dict[str, str] = {}
    failures = ""
    for name in sorted(x.name for x in pkgutil.iter_modules()):
        if name.startswith("onnxruntime_ep_"):
            try:
                package = importlib.import_module(name)
                libraries |= dict.fromkeys(package.get_ep_names(), package.get_library_path())
            except Exception as error:
                failures += f" The package {name} fails with {type(error).__name__}: {error}."
    return libraries, failures


@cache
def _register(name: str, path: str) -> None:
    try:
        engine.module().register_execution_provider_library(name, path)
    except Exception as error:
        raise MissingProviderError(
            f"its library {path} cannot be loaded ({engine.cause(error)}). "
            "Check that path, and install the libraries that it needs."
        ) from None


def _choose(provider: str, options: Mapping[str, str], devices: list[Any]) -> Any:
    """Take the first device that fits the options. A CPU comes after all other hardware."""
    own = sorted((x for x in devices if x.ep_name == provider), key=lambda x: _type(x) == "CPU")
    wanted = {key: options[key].upper() for key in CHOOSING_OPTIONS if key in options}
    listed = []
    for index, device in enumerate(own):
        # The hardware's own id names a product, and so is the same for two cards of one kind.
        place = sum(_type(other) == _type(device) for other in own[:index])
        number = device.ep_options.get("device_id", str(place))
        listed.append(facts := {"device_type": _type(device), "device_id": number})
        if wanted.items() <= facts.items():
            return device
    if listed:
        raise MissingProviderError(
            f"its provider {provider} has no device with {_spell(wanted)}. "
            f"Choose one of these in `options`: {'; '.join(map(_spell, listed))}."
        )
    others = ", ".join(
        dict.fromkeys(f"{x.ep_name} on {x.device.vendor} {_type(x)}" for x in devices)
    )
    raise MissingProviderError(
        f"its provider {provider} finds no device that it supports; onnxruntime has {others}. "
        "Check the provider's name, and the hardware and drivers that it needs."
    )


def _type(device: Any) -> str:
    return str(device.device.type.name)


def _spell(options: Mapping[str, str]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in options.items())
