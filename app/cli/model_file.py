"""A model file for ``inspect`` and ``compile``, which work on it without a daemon."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trilane.runtime import model_files
from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.errors import TrilaneError
from trilane.runtime.system import shm
from trilane.runtime.tensors import Signature
from trilane.workers.backends.core import write_portable
from trilane.workers.backends.registry import Registry
from trilane.workers.backends.source import MissingSidecarsError, ModelSource, unpack
from trilane.workers.compute.importers.from_tflite.signatures import signature_names

_MAX_BYTES, _MAX_NESTING = Settings().max_model_mb * MIB, Settings().max_model_nesting


class ModelFile:
    """A file that is read as ``load`` would read it, within a daemon's default limits."""

    def __init__(self, path: str, signature: str | None) -> None:
        self.path = Path(os.path.expanduser(path))
        self._snapshot = model_files.snapshot(path, self.path, _MAX_BYTES)
        self.data = unpack(self._snapshot, _MAX_NESTING, signature).data

    def signatures(self) -> list[str]:
        """Name all the signatures of a TFLite file, whichever was chosen."""
        whole = unpack(self._snapshot, _MAX_NESTING)
        return signature_names(whole.data) if whole.format == "tflite" else []

    def compile(self) -> tuple[Signature, memoryview]:
        """Return the model's signature and its portable image."""
        Registry(())  # This registers the installed custom operators.
        image = io.BytesIO()
        return self._with_source(partial(write_portable, image=image)), image.getbuffer()

    def try_engines(self) -> tuple[str, Signature] | None:
        """Return the first device but the core that takes the model, and the signature there."""
        kind = ModelSource(self.data).format
        for backend in Registry(()).on_cores:
            if (name := backend.name) != "core" and kind in (backend.formats or ()):
                with contextlib.suppress(ImportError, TrilaneError):
                    backend.version()
                    with shm.frozen_file("image") as (_, image):
                        return name, self._with_source(partial(backend.compile, image=image))
        return None

    def _with_source(self, compile_source: Callable[[ModelSource], Signature]) -> Signature:
        """Compile the file, and again with its external files if it needs them."""
        try:
            return compile_source(ModelSource(self.data))
        except MissingSidecarsError as missing:
            whole = model_files.with_external_files(
                self._snapshot, self.path, missing.names, _MAX_BYTES
            )
        return compile_source(unpack(whole, _MAX_NESTING))
