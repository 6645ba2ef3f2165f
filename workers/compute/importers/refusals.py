"""Collects what a model needs and the core lacks, so that one error can name it all."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.compute.shapes import OperandError

_NODES_NAMED = 5
"""For each cause."""


class UnsupportedNodesError(NotSupportedError):
    """A refusal with a reason for each node that is to blame, by its name in ``source.nodes()``."""

    def __init__(self, message: str, reasons: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = dict(reasons or {})


class Refusals:
    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}
        self._subjects: dict[str, list[str]] = defaultdict(list)

    @contextlib.contextmanager
    def blame(self, part: str, name: str, op_type: str = "") -> Iterator[None]:
        """A malformed part ends the import. An unsupported one is noted, and the import goes on."""
        subject = f"{part} '{name}'"
        try:
            yield
        except OperandError as error:
            kind = f" ({op_type})" if op_type else ""
            raise InvalidModelError(f"{subject}{kind} {error}") from None
        except NotSupportedError as error:
            cause = " with ".join(filter(None, [op_type, str(error)]))
            self._subjects[cause].append(subject)
            if part == "node":
                self._reasons[name] = f"the core does not support {cause}"

    def raise_any(self) -> None:
        causes = []
        for cause, subjects in self._subjects.items():
            more = len(subjects) - _NODES_NAMED
            named = ", ".join(subjects[:_NODES_NAMED]) + (f" and {more} more" if more > 0 else "")
            causes.append(f"{cause} ({named})")
        if causes:
            message = f"the core does not support: {'; '.join(causes)}."
            raise UnsupportedNodesError(message, self._reasons)
