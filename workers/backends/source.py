"""A model as a backend gets it."""

from __future__ import annotations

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


@dataclass(frozen=True, eq=False)
class ModelSource:
    """A model file, and the files beside it that it refers to, by the names that it uses.

    A model whose graphs lie within each other deeper than ``max_nesting`` must be refused.
    """

    data: memoryview
    sidecars: Mapping[str, memoryview] = field(default_factory=dict)
    max_nesting: int = 16

    @cached_property
    def format(self) -> str | None:
        """One of ``Backend.formats``. Whatever is not known to be something else is "onnx"."""
        try:
            return "npubin" if npubin.is_npubin(self.data) else formats.identify(self.data)
        except InvalidModelError:
            return None

    def nodes(self) -> Sequence[ListedNode]:
        """The ``name``, ``operator``, ``inputs`` and ``outputs`` of each node in the file."""
        from trilane.workers.compute.importers import listing  # and with it the parsers

        return listing.list_nodes(self.data, self.max_nesting)[1]


class MissingSidecarsError(Exception):
    """The model refers to other files. The client opens them, and the compilation starts again."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(", ".join(names))
        self.names = tuple(names)


def unpack(snapshot: Snapshot, max_nesting: int) -> ModelSource:
    try:
        view, files = shm.map_frozen(snapshot.fd), snapshot.sidecars
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"the model's file cannot be mapped: {error}") from None
    if any(file.offset + file.size > len(view) for file in files):
        raise InvalidArgumentError("a sidecar lies outside the model's memfd.")
    sidecars = {file.name: view[file.offset : file.offset + file.size] for file in files}
    return ModelSource(view[: snapshot.size], sidecars, max_nesting)
