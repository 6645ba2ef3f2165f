"""Outcomes that wait for the end of the loop's turn, to leave in bundles."""

from __future__ import annotations

from trilane.runtime.protocol.client import MAX_BUNDLE, Message, Outcome, Outcomes
from trilane.scheduler.io.connection import Connection

MAX_OUTPUTS = 8
"""An outcome with more is not bundled, so that no bundle can be too long for a packet."""


class Outbox(dict[Connection[Message], list[Outcome]]):
    def put(self, connection: Connection[Message], outcome: Outcome) -> None:
        if (outcomes := self.get(connection)) is None:
            self[connection] = [outcome]
        elif len(outcomes) < MAX_BUNDLE:
            outcomes.append(outcome)
        else:
            connection.send(Outcomes(tuple(outcomes)))
            self[connection] = [outcome]

    def flush(self) -> None:
        for connection, outcomes in self.items():
            connection.send(Outcomes(tuple(outcomes)))
        self.clear()
