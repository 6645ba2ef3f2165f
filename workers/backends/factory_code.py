"""The image of a Python model, which is the operator's source code as it was when installed.

Workers import from the image and not from the disk. So one that replaces a dead worker runs the
same code as the others, whatever has been edited since. Libraries come from the disk as usual.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, ModuleType
from typing import Any

import msgspec


class Source(msgspec.Struct, array_like=True):
    path: bytes
    text: bytes


class Code(msgspec.Struct, array_like=True):
    """A factory's reference, the ``sys.path`` that finds it, and its own modules by name."""

    reference: str
    search_path: list[bytes]
    sources: dict[str, Source]


def open_image(image: memoryview) -> str:
    """Have later imports use the code in an image, and return the reference to its factory."""
    code = msgspec.msgpack.decode(image, type=Code)
    import_from(code)
    return code.reference


def import_from(code: Code) -> None:
    """Have later imports use these sources, and add to them those that they read from the disk."""
    sys.path[:] = dict.fromkeys([*map(os.fsdecode, code.search_path), *sys.path])
    importlib.invalidate_caches()  # The fork server may have listed a folder long ago.
    imported = {name: sys.modules[name] for name in code.sources.keys() & sys.modules.keys()}
    if any(_source_of(module) != code.sources[name] for name, module in imported.items()):
        for name in imported:  # They are a plug-in's, or another version's, which keeps them.
            del sys.modules[name]
    others = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    sys.meta_path[:] = [_Finder(code), *others]


def is_own(spec: ModuleSpec | None, reference: str) -> bool:
    """Whether a module is Python source of the factory's package, or of no installed library."""
    if spec is None or type(spec.loader) is not SourceFileLoader:
        return False
    package = spec.name.partition(".")[0]
    if package in ("trilane", *sys.stdlib_module_names):
        return False
    is_installed = {"site-packages", "dist-packages"} & set(spec.loader.path.split(os.sep))
    return not is_installed or package == reference.replace(":", ".").partition(".")[0]


def _source_of(module: ModuleType) -> Source | None:
    loader = getattr(module, "__loader__", None)
    return loader.source if isinstance(loader, _Loader) else None


class _Loader(SourceFileLoader):
    """Compiles a module from given text. A .pyc file misses an edit within the same second."""

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, os.fsdecode(source.path))
        self.source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.source.text, self.path)


class _Finder:
    def __init__(self, code: Code) -> None:
        self._code = code

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        sources = self._code.sources
        if name not in sources:
            others: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
            found = (x.find_spec(name, path, target) for x in others if hasattr(x, "find_spec"))
            spec: ModuleSpec | None = next(filter(None, found), None)
            if not (spec and spec.origin and is_own(spec, self._code.reference)):
                return spec
            with open(spec.origin, "rb") as file:
                sources[name] = Source(os.fsencode(spec.origin), file.read())
        loader = _Loader(name, sources[name])
        return spec_from_file_location(name, loader.path, loader=loader)
