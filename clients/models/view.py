"""A model as its requests see it: the tensors that they pass and get, and the way to its lease."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

from trilane.clients.memory.placement import Layout
from trilane.clients.models.queries import ModelLease
from trilane.clients.transport.connection import Connection
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.constraints import Constraints
from trilane.runtime.protocol.records import Notes
from trilane.runtime.strings import as_sent
from trilane.runtime.tensors import Array, TensorSpec, selectors, static_size

_MAX_GUESS_BYTES = 64 * 2**20


class ModelView(ABC):
    """A whole ``Registration``, or what is left of one without a session's state."""

    endpoint: Endpoint
    name: str
    device: str
    defaults: Constraints
    notes: Notes
    is_bare: bool
    """Whether the model declares no tensors, and so takes any."""
    last_layout: Layout | None = None
    """The last request's layout, which the next one uses if its shapes are the same."""

    def set_tensors(self, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.sent_inputs = tuple(map(as_sent, inputs))
        """The inputs as they lie in shared memory."""
        self.output_names = tuple(spec.name for spec in outputs)
        self.output_aliases = selectors(outputs) or None
        self._sizes = [static_size(spec) for spec in outputs]
        self.static_sizes = [] if None in self._sizes else [size or 0 for size in self._sizes]
        """The outputs' sizes in bytes. It is empty if any of them depends on the request."""
        self._last_sizes = 1, [size or 0 for size in self._sizes]
        self.last_layout = None

    @abstractmethod
    def check_open(self) -> None: ...

    @abstractmethod
    def register(self, connection: Connection) -> ModelLease:
        """Return the model's lease on this connection, loading it there if need be."""

    @abstractmethod
    def retry_if_refused(self) -> None:
        """Drop a lease whose load failed, since a restarted daemon may succeed the next time."""

    def guess_sizes(self, input_bytes: int) -> list[int]:
        """Guess the outputs' sizes in bytes. A dynamic one is taken to grow with the inputs."""
        last_input_bytes, last_sizes = self._last_sizes
        if input_bytes == last_input_bytes and max(last_sizes, default=0) <= _MAX_GUESS_BYTES:
            return last_sizes
        statics = self._sizes or [None] * len(last_sizes)
        return [
            min(-(-last * input_bytes // last_input_bytes), _MAX_GUESS_BYTES)
            if static is None
            else static
            for static, last in zip(statics, last_sizes, strict=True)
        ]

    def remember_sizes(self, input_bytes: int, outputs: Iterable[Array]) -> None:
        """Note the sizes for the next request. Strings vary in length, so they get more room."""
        sizes = [2 << x.nbytes.bit_length() if x.dtype.names else x.nbytes for x in outputs]
        self._last_sizes = input_bytes, sizes
        if (layout := self.last_layout) and layout.output_sizes != sizes:
            self.last_layout = None
