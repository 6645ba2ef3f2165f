"""A model as a backend gets it."""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from trilane.runtime import npubin
from trilane.runtime.errors import InvalidArgumentError, InvalidModelError
from trilane.runtime.model_files import Snapshot
from trilane.runtime.system import shm
from trilane.workers.compute.importers import formats

if TYPE_CHECKING:
    from trilane.workers.compute.importers.listing import ListedNode


@dataclass(frozen=True)
class ModelSource:
    """A model file's bytes, with its external files as ``sidecars``, by the names that it uses.

    A backend must refuse a model whose graphs are nested deeper than ``max_nesting``.
    """

    data: memoryview
    sidecars: Mapping[str, memoryview] = field(default_factory=dict)
    max_nesting: int = 16

    def __hash__(self) -> int:
        """Hash only the size, so that a source can be a key without its bytes being read."""
        return len(self.data)

    @cached_property
    def format(self) -> str | None:
        """The file's format, as in ``Backend.formats``, or ``None`` if it is plainly no model.

        A file that is not known to be something else counts as "onnx".
        """
        try:
            return "npubin" if npubin.is_npubin(self.data) else formats.identify(self.data)
        except InvalidModelError:
            return None

    def nodes(self) -> Sequence[ListedNode]:
        """List the file's nodes, each with ``name``, ``operator``, ``inputs`` and ``outputs``."""
        from trilane.workers.compute.importers import listing  # This loads the parsers.

        return listing.list_nodes(self.data, self.max_nesting)[1]


class MissingSidecarsError(Exception):
    """Raise this if the model refers to external files that ``sidecars`` lacks.

    The client then sends the files with these ``names``, and the compilation starts again.
    """

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(", ".join(names))
        self.names = tuple(names)


def unpack(snapshot: Snapshot, max_nesting: int, signature: str | None = None) -> ModelSource:
    """Map a snapshot, and split it into the model and its external files.

    With a ``signature``, the model is a TFLite file whose first subgraph is that signature's.
    """
    try:
        view, files = shm.map_frozen(snapshot.fd), snapshot.external_files
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"the model's file cannot be mapped: {error}") from None
    if any(file.offset + file.size > len(view) for file in files):
        raise InvalidArgumentError("an external file lies outside the model's memfd.")
    sidecars = {file.name: view[file.offset : file.offset + file.size] for file in files}
    data = view[: snapshot.size]
    if signature is not None:
        from trilane.workers.compute.importers.from_tflite import signatures  # This loads a parser.

        if ModelSource(data).format != "tflite":
            raise InvalidArgumentError("it is no TFLite file, and only those have signatures.")
        # Only the few pages that change are copied.
        data = memoryview(mmap.mmap(snapshot.fd.number, len(data), access=mmap.ACCESS_COPY))
        signatures.put_first(data, signature)
    return ModelSource(data.toreadonly(), sidecars, max_nesting)
