"""What the gateway does for a caller, whichever transport brought the request."""

from __future__ import annotations

import asyncio
import hmac
import resource
import time
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trilane.clients.aio.client import Results
from trilane.clients.aio.waiter import WAITER
from trilane.clients.gateway.core import tensors
from trilane.clients.gateway.core.calls import Call, OutcomeReader
from trilane.clients.gateway.core.catalog import Catalog, Entry
from trilane.clients.gateway.core.errors import RefusalError
from trilane.clients.gateway.core.parameters import Parameters, number_of
from trilane.clients.models.registration import Registration
from trilane.clients.requests.generation import Generation
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime import VERSION
from trilane.runtime.constraints import Constraints, Priority, parse_member
from trilane.runtime.errors import (
    InvalidArgumentError,
    NotSupportedError,
    PermissionDeniedError,
    RequestTimeoutError,
    UnavailableError,
)
from trilane.runtime.tensors import Array

PRIORITY_HEADER = "trilane-priority"
MAX_CONNECTIONS = 1024
"""How many connections, or gRPC calls, one process keeps open."""
_SPARE_DESCRIPTORS = 256
"""What a process keeps for the daemon's sockets, for shared memory, and for refusing callers."""
PATIENCE_S = 60
"""How long a request may take to arrive, and how long a caller may leave its answer unread."""
KEEP_ALIVE_S = 75  # above that of common load balancers, so that they close first
DRAIN_S = 5
"""How long open requests have to finish once the gateway is told to stop."""


@dataclass(frozen=True)
class GatewayOptions:
    """What the gateway asks of its callers, and the limits that it puts on them."""

    token: str | None
    max_priority: Priority
    timeout_ms: float | None
    max_body_bytes: int

    @property
    def default_priority(self) -> Priority:
        return min(Priority.MID, self.max_priority)


def most_connections() -> int:
    """Return how many connections this process's limit on descriptors leaves room for."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(MAX_CONNECTIONS, max(descriptors - _SPARE_DESCRIPTORS, descriptors // 4))


def labelled_priority(headers: Mapping[str, str]) -> Priority | None:
    """Return the priority that the header ``Trilane-Priority`` gives, if there is one."""
    label = headers.get(PRIORITY_HEADER)
    return None if label is None else parse_member(Priority, "Trilane-Priority", label[:40])


class Service:
    """One process's share of the gateway, which is a client of the daemon. It needs a running loop.

    ``headers`` are those of HTTP or the metadata of gRPC, with their names in lower case.
    """

    def __init__(
        self, endpoint: Endpoint, given: Mapping[str, Registration], options: GatewayOptions
    ) -> None:
        self.options, self.catalog = options, Catalog(endpoint, given)
        self._reader = OutcomeReader()

    def authorise(self, headers: Mapping[str, str]) -> None:
        if (token := self.options.token) is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            given.strip().encode(), token.encode()
        ):
            message = "this gateway needs the header 'Authorization: Bearer TOKEN'."
            raise RefusalError("unauthenticated", message)

    def priority_of(self, asked: Priority | None, headers: Mapping[str, str]) -> Priority:
        """Return what the parameters asked for, or else the header, if the gateway allows it."""
        most, label = self.options.max_priority, labelled_priority(headers)
        if asked is None:
            asked = self.options.default_priority if label is None else label
        if asked > most:
            raise PermissionDeniedError(
                f"this gateway allows priorities from {number_of(most)} ({most.name}) down, "
                f"and was asked for {number_of(asked)}."
            )
        return asked

    def timeout_ms_of(self, given: Parameters, left_ms: float | None) -> float | None:
        """The time left until a caller's deadline takes the place of the gateway's default."""
        given_ms = given.timeout / 1000
        if left_ms is None:
            return given_ms or self.options.timeout_ms
        return min(left_ms, given_ms or left_ms)

    def constraints_of(
        self, given: Parameters, headers: Mapping[str, str], left_ms: float | None = None
    ) -> Constraints:
        given.check_supported()
        priority = self.priority_of(given.asked_priority, headers)
        return Constraints(priority, self.timeout_ms_of(given, left_ms))

    async def model_for(
        self, name: str, version: str, constraints: Constraints, since: float
    ) -> Entry:
        """Return a request's model, within the request's timeout, which counts from ``since``."""
        if (entry := self.catalog.known(name, version)) is None:
            limit_ms = constraints.timeout_ms
            left_s = limit_ms and since + limit_ms / 1000 - time.monotonic()
            try:
                entry = await asyncio.wait_for(self.catalog.find(name), left_s)
            except TimeoutError:
                raise RequestTimeoutError(
                    f"the request missed its timeout of {limit_ms:g} ms while the gateway was "
                    f"opening the model {name!r:.200}."
                ) from None
        entry.use_lane(constraints.priority)
        return entry

    def call(
        self,
        entry: Entry,
        inputs: dict[str, Array],
        outputs: Collection[str],
        constraints: Constraints,
    ) -> Call:
        """Check a request's inputs, and the names of the outputs that it wants."""
        arguments = _arguments(entry.model, inputs, outputs)
        return Call(self._reader, entry.model, arguments, constraints)

    def generate(
        self,
        entry: Entry,
        inputs: dict[str, Array],
        outputs: Collection[str],
        constraints: Constraints,
    ) -> Results:
        arguments = _arguments(entry.model, inputs, outputs)
        priority, timeout_ms = constraints.priority, constraints.timeout_ms
        return Results(
            Generation(
                entry.model, WAITER, arguments, {"priority": priority, "timeout_ms": timeout_ms}
            )
        )

    def describe(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration", "schedule_policy"]
        return {"name": "trilane", "version": VERSION, "extensions": extensions}

    async def check_ready(self) -> None:
        if (await self.catalog.stats())["status"] == "error":
            raise UnavailableError("the daemon's workers keep dying.")

    async def check_model_ready(self, name: str, version: str, headers: Mapping[str, str]) -> None:
        """Wait until the model is warm in the lane that a request with these headers would use."""
        lane = self.priority_of(None, headers)
        entry = await self.catalog.find(name, version)
        await self.check_ready()
        await entry.warm(lane)

    async def list_models(self) -> list[dict[str, str]]:
        """A cold model is READY too, since to Triton's clients that means it takes requests."""
        return [{"name": x, "version": "1", "state": "READY"} for x in await self.catalog.names()]

    async def describe_model(self, name: str, version: str) -> dict[str, Any]:
        model = (await self.catalog.find(name, version)).model
        inputs = [tensors.describe(spec) for spec in model.inputs]
        outputs = [tensors.describe(spec) for spec in model.outputs]
        about = {"name": name, "versions": ["1"], "platform": model.device}
        properties = {"properties": metadata} if (metadata := _metadata_of(model)) else {}
        return {**about, "inputs": inputs, "outputs": outputs, **properties}

    async def configure_model(self, name: str, version: str) -> dict[str, Any]:
        model = (await self.catalog.find(name, version)).model
        inputs = [tensors.configure(spec) for spec in model.inputs]
        outputs = [tensors.configure(spec) for spec in model.outputs]
        about = {"name": name, "platform": model.device, "max_batch_size": 0}
        values = {key: {"string_value": value} for key, value in _metadata_of(model).items()}
        parameters = {"parameters": values} if values else {}
        return {**about, "input": inputs, "output": outputs, **parameters}


def _metadata_of(model: Registration) -> dict[str, str]:
    try:
        return model.metadata
    except NotSupportedError:  # An older daemon's models are described without it.
        return {}


def _arguments(
    model: Registration, inputs: dict[str, Array], outputs: Collection[str]
) -> Sequence[Any]:
    """Return the inputs as the model takes them, which is in order wherever their names allow."""
    if model.is_bare:
        names = [f"input_{number}" for number in range(len(inputs))]
    else:
        check_outputs(outputs, model.output_names, model.output_aliases or ())
        names = [spec.name for spec in model.inputs]
    if len(inputs) == len(names) and all(map(inputs.__contains__, names)):
        return [inputs[name] for name in names]
    if model.is_bare:
        raise InvalidArgumentError(f"this model declares no inputs, so call them {names}.")
    return [inputs]


def check_outputs(wanted: Collection[str], names: Sequence[str], aliases: Container[Any]) -> None:
    for name in wanted:
        if name not in names and name not in aliases:
            raise InvalidArgumentError(
                f"there is no output {name!r}; the outputs are {list(names)}."
            )
