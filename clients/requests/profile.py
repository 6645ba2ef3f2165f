"""A request to time a model's steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from trilane.clients.memory.pool import Pool
from trilane.clients.models.view import ModelView
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.result import Result
from trilane.clients.transport.connection import Connection
from trilane.runtime.constraints import Overrides
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.client import MAX_PROFILE_RUNS, Submit
from trilane.runtime.reports import Profile


class ProfileRequest(PreparedRequest):
    """Its result's only array is a ``Profile`` in msgpack."""

    def __init__(
        self, model: ModelView, inputs: Sequence[Any], runs: int, constraints: Overrides
    ) -> None:
        if not isinstance(runs, int) or not 1 <= runs <= MAX_PROFILE_RUNS:
            raise InvalidArgumentError(f"runs must be from 1 to {MAX_PROFILE_RUNS}, got {runs!r}.")
        constraints.setdefault("timeout_ms", None)
        super().__init__(model, inputs, None, model.defaults.override(**constraints))
        self._runs = runs

    def stage(self, connection: Connection, pool: Pool) -> Submit:
        return self._without_slots(super().stage(connection, pool), profile_runs=self._runs)

    @staticmethod
    def read(result: Result) -> Profile:
        return msgspec.msgpack.decode(result[0].data, type=Profile)
