"""What the blocking and the asyncio interface have in common: all that does not wait."""

from __future__ import annotations

from trilane.clients.endpoint import Endpoint
from trilane.clients.registration import Registration
from trilane.runtime.constraints import NotiMode, Priority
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
