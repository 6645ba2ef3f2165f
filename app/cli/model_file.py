"""A model file for ``inspect`` and ``compile``, which work on it without a daemon."""

from __future__ import annotations

import io
import os
from pathlib import Path

from trilane.runtime import model_files
from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.system import shm
from trilane.runtime.tensors import Signature
from trilane.workers.backends.core import write_portable
from trilane.workers.backends.registry import Registry
from trilane.workers.backends.source import MissingSidecarsError, ModelSource, unpack

_MAX_BYTES = Settings().max_model_mb * MIB


class ModelFile:
    """A file that is read as ``load`` would read it, within a daemon's default limits."""

    def __init__(self, path: str) -> None:
        self.path = Path(os.path.expanduser(path))
        self._snapshot = model_files.snapshot(path, self.path, _MAX_BYTES)
        self.data = shm.map_frozen(self._snapshot.fd)

    def compile(self) -> tuple[Signature, memoryview]:
        """Return the model's signature and its portable image."""
        Registry(())  # This registers the installed custom operators.
        image = io.BytesIO()
        try:
            return write_portable(ModelSource(self.data), image), image.getbuffer()
        except MissingSidecarsError as missing:
            whole = model_files.with_external_files(
                self._snapshot, self.path, missing.names, _MAX_BYTES
            )
        return write_portable(unpack(whole, Settings().max_model_nesting), image), image.getbuffer()
