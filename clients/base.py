"""What the blocking and the asyncio interface have in common: all that does not wait."""

from __future__ import annotations

import math
import time

from trilane.clients.buffer import Buffer
from trilane.clients.memory.placement import Placement
from trilane.clients.models.registration import Registration
from trilane.clients.requests.arguments import Buffers
from trilane.clients.requests.burst import BurstDriver, Steps
from trilane.clients.requests.prepared import BoundRequest, place_in_buffers
from trilane.clients.result import Result
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.constraints import NotiMode, Overrides, Priority, parse_timeout, parse_wait
from trilane.runtime.errors import InvalidArgumentError, RequestTimeoutError
from trilane.runtime.tensors import TensorSpec


class ClientHandle:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    @property
    def address(self) -> str:
        """The directory of the daemon's sockets, which other processes can give to ``connect``."""
        return str(self._endpoint.address)

    @property
    def name(self) -> str:
        """What this app is called in the daemon's stats."""
        return self._endpoint.name

    @property
    def priority(self) -> Priority:
        return self._endpoint.defaults.priority

    def __repr__(self) -> str:
        return f"<Client {self.name!r} at {self.address}>"


class ModelHandle:
    def __init__(self, registration: Registration) -> None:
        self._registration = registration

    @property
    def name(self) -> str:
        return self._registration.name

    @property
    def device(self) -> str:
        return self._registration.device

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._registration.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._registration.outputs

    @property
    def priority(self) -> Priority:
        return self._registration.defaults.priority

    @property
    def timeout_ms(self) -> float | None:
        return self._registration.defaults.timeout_ms

    @property
    def notimode(self) -> NotiMode:
        return self._registration.defaults.notimode

    def __repr__(self) -> str:
        return f"<Model {self.name!r} on {self.device}, {self.priority.name}>"


class RequestHandle:
    def __init__(
        self, model: Registration, inputs: Buffers, outputs: Buffers, constraints: Overrides
    ) -> None:
        self._model = model
        self._defaults = model.defaults.override(**constraints)
        self._placement: Placement | None = place_in_buffers(model, inputs, outputs)

    def _call(self, constraints: Overrides) -> BoundRequest:
        if self._placement is None:
            raise InvalidArgumentError("the request is closed.")
        return BoundRequest(self._model, self._placement, self._defaults.override(**constraints))


class BurstHandle:
    _CLOSING_S = 0.1  # for the worker to leave by itself, before it is cancelled

    def __init__(self, driver: BurstDriver) -> None:
        self._driver = driver

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(self._driver.inputs)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(self._driver.outputs)

    @property
    def ring_fd(self) -> int:
        """An eventfd. Any process that writes to it starts a run on what is in ``inputs``."""
        return self._driver.ring

    @property
    def free_fd(self) -> int:
        """An eventfd, readable once ``inputs`` may be filled: at first, after ``wait``."""
        return self._driver.free.number

    def _opening(self, timeout_ms: float | None) -> Steps[None]:
        limit_ms = parse_timeout("open_timeout_ms", timeout_ms) or math.inf
        if not (yield from self._driver.opening(time.monotonic() + limit_ms / 1000)):
            yield from self._driver.stopping()
            raise RequestTimeoutError(
                f"the burst got no core in its open_timeout_ms of {limit_ms:g}."
            )

    def _awaiting(self, wait_ms: float | None) -> Steps[Result | None]:
        return self._driver.awaiting(time.monotonic() + parse_wait(wait_ms))
