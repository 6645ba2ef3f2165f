"""Installing a Python model: calling its factory once, and noting all that the factory read.

What it read makes the model's key, so a reload replaces the model only if some of that has changed.
Python reports the files that it opens, but native code and other programs do not. A factory that
uses those gets a new key each time.
"""

from __future__ import annotations

import ast
import contextlib
import os
import stat
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ExtensionFileLoader
from importlib.util import resolve_name, source_from_cache
from typing import Any

import msgspec

from trilane.runtime.system import shm
from trilane.runtime.tensors import to_wire
from trilane.workers.backends import factory_code, function
from trilane.workers.compilation.cache import Image
from trilane.workers.compilation.cache_keys import key_of

_HIDDEN_READS = frozenset(
    [
        "ctypes.dlopen",
        "os.fork",
        "os.posix_spawn",
        "os.system",
        "socket.connect",
        "socket.sendto",
        "sqlite3.connect",
        "subprocess.Popen",
    ]
)
"""The audit events after which a factory may have read anything."""
_READ_THROUGH_PYTHON = frozenset({"numpy", "zmq", *sys.stdlib_module_names})


def install(reference: str, search_path: Sequence[str], plug_ins: set[str]) -> tuple[bytes, Image]:
    """Return a Python model's key and image. ``plug_ins`` has the modules that those imported."""
    code = factory_code.Code(reference, list(map(os.fsencode, search_path)), {})
    sys.path[:] = search_path
    factory_code.import_from(code)
    module = reference.partition(":")[0]
    if module in plug_ins and factory_code.is_own(sys.modules[module].__spec__, reference):
        del sys.modules[module]  # It is as old as the fork server.
    trilanes, reads = sys.modules.keys() - plug_ins, _Reads()
    sys.addaudithook(reads.note)
    signature = function.PythonModel(reference).signature
    stamps = reads.stamps.copy()
    for source in code.sources.values():
        stamps.pop(source.path, None)
    is_known = not (
        reads.are_hidden
        or _has_native_code(sys.modules.keys() - trilanes)
        or any(_imports_later(name, source.text) for name, source in code.sources.items())
    )
    tensors = [list(map(to_wire, side)) for side in signature]
    facts = reference, sorted(code.sources.items()), sorted(stamps.items()), tensors
    encoded = msgspec.msgpack.encode(code)
    image = Image(shm.frozen_copy("image", encoded), len(encoded), signature)
    return key_of(facts if is_known else os.urandom(32)), image


class _Reads:
    """An audit hook that stamps each file and folder as it is first opened for reading.

    A stamp is not of the content, since each worker reads the file for itself. One may have done so
    while the file was different, even if it has been changed back since.
    """

    def __init__(self) -> None:
        self.stamps: dict[bytes, tuple[int, ...]] = {}
        self.are_hidden = False

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_ACCMODE != os.O_WRONLY:
            self._stamp(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            caller = sys._getframe(1).f_code.co_filename  # noqa: SLF001
            if not caller.startswith("<frozen importlib"):  # That lists all of sys.path.
                self._stamp(arguments[0] or ".")
        elif event in _HIDDEN_READS:
            self.are_hidden = True

    def _stamp(self, given: Any) -> None:
        if isinstance(given, int):
            return  # It was opened by its path before.
        path = os.fsdecode(given)
        with contextlib.suppress(ValueError):
            path = source_from_cache(path) if path.endswith(".pyc") else path
        with contextlib.suppress(OSError, ValueError):
            found = os.stat(path)
            if stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
                stamp = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
                self.stamps.setdefault(os.fsencode(os.path.abspath(path)), stamp)


def _has_native_code(modules: Collection[str]) -> bool:
    foreign = (name for name in modules if name.partition(".")[0] not in _READ_THROUGH_PYTHON)
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in foreign)
    return any(spec and isinstance(spec.loader, ExtensionFileLoader) for spec in specs)


def _imports_later(module: str, text: bytes) -> bool:
    """Whether a module's functions import something that the factory has not imported."""
    if module not in sys.modules:
        return False  # Its import failed, and the factory did without it.
    functions = ast.FunctionDef | ast.AsyncFunctionDef
    bodies = (ast.walk(node) for node in ast.walk(ast.parse(text)) if isinstance(node, functions))
    return any(
        name.partition(".")[0] not in ("trilane", *_READ_THROUGH_PYTHON)
        for body in bodies
        for node in body
        for name in _not_imported(node, getattr(sys.modules[module], "__package__", None))
    )


def _not_imported(node: ast.AST, package: str | None) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name not in sys.modules)
    elif isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):  # It can never be imported.
            home = resolve_name("." * node.level + (node.module or ""), package)
            known = getattr(sys.modules.get(home), "__dict__", {})
            yield from (home for alias in node.names if alias.name not in known)
