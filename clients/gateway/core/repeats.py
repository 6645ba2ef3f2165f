"""Running a request again, for a caller in a loop, without decoding or checking it again."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from trilane.clients.gateway.core.calls import LARGE_BYTES, Call
from trilane.clients.models.registration import Registration
from trilane.runtime.tensors import Array

_MAX_BYTES = 2 * LARGE_BYTES  # of its inputs and outputs together


class Repeat:
    """A finished call, kept for the next request that differs only in its tensors' bytes.

    The rest of such a request is the same byte for byte, so it has passed every check already. If
    the outputs have their former shapes, they lie where they did, and so the answer is known too.
    """

    def __init__(
        self, call: Call, packet: bytes, spans: Sequence[slice], places: Sequence[memoryview]
    ) -> None:
        assert isinstance(call.model, Registration)
        self.call, self._model, self._outputs = call, call.model, call.plain_outputs
        self._size, self._tensors = len(packet), list(zip(spans, places, strict=True))
        starts, stops = [0, *(x.stop for x in spans)], [*(x.start for x in spans), len(packet)]
        self._rest = [(packet[a:b], a) for a, b in zip(starts, stops, strict=True) if a < b]

    @classmethod
    def of(
        cls, call: Call, packet: bytes, spans: Sequence[slice], inputs: Collection[Array]
    ) -> Repeat | None:
        """Keep a call if that is possible. ``spans`` say where each input was in its packet."""
        if not call.plain_outputs or call.block_bytes > _MAX_BYTES or len(spans) != len(inputs):
            return None
        places = call.places_of(inputs)
        return None if places is None else cls(call, packet, spans, places)

    def matches(self, packet: bytes) -> bool:
        if len(packet) != self._size or self.call.connection.ended or self._model.is_left_behind:
            return False
        return all(itertools.starmap(packet.startswith, self._rest))

    def start(self, packet: bytes, since: float, timeout_ms: float | None) -> None:
        """Send the request in a packet that ``matches``."""
        view = memoryview(packet)
        for span, place in self._tensors:
            place[:] = view[span]
        self.call.send(since, timeout_ms)

    def is_as_before(self) -> bool:
        """Whether the request has finished, with outputs of the same shapes in the same places."""
        return (outcome := self.call.outcome) is not None and outcome.outputs == self._outputs
