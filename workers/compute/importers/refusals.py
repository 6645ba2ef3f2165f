"""Collects what a model needs and the core lacks, so that one error can name it all."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.compute.shapes import OperandError, UndecidedError

_NODES_NAMED = 5
"""How many nodes the error names for each cause."""


class UnsupportedNodesError(NotSupportedError):
    """A backend cannot run some nodes.

    ``reasons`` says why for each, by its name in ``source.nodes()``.
    """

    def __init__(self, message: str, reasons: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = dict(reasons or {})


class Refusals:
    """The unsupported parts of one model, grouped by what the core lacks."""

    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}
        self._subjects: dict[str, dict[str, None]] = defaultdict(dict)

    @contextlib.contextmanager
    def blame(
        self, part: str, name: str, op_type: str = "", listed: str | None = None
    ) -> Iterator[None]:
        """Wrap the import of one part of a model, such as a node, and name it in any error.

        A malformed part ends the import. An unsupported one is noted, and the import goes on. For
        a node within a function, ``listed`` is the node of the model's graph that calls it.
        """
        subject = f"{part} '{name}'"
        try:
            yield
        except OperandError as error:
            kind = f" ({op_type})" if op_type else ""
            raise InvalidModelError(f"{subject}{kind} {error}") from None
        except (NotSupportedError, UndecidedError) as error:
            detail = "an input of unknown rank" if isinstance(error, UndecidedError) else str(error)
            cause = " with ".join(filter(None, [op_type, detail]))
            self._subjects[cause][subject] = None
            if part == "node":
                self._reasons[listed or name] = f"the core does not support {cause}"

    def raise_any(self) -> None:
        """Raise one error that names all that was noted, if anything was."""
        causes = []
        for cause, subjects in self._subjects.items():
            more = len(subjects) - _NODES_NAMED
            named = ", ".join(list(subjects)[:_NODES_NAMED]) + (
                f" and {more} more" if more > 0 else ""
            )
            causes.append(f"{cause} ({named})")
        if causes:
            message = f"the core does not support: {'; '.join(causes)}."
            raise UnsupportedNodesError(message, self._reasons)
