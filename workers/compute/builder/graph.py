"""``Graph`` and ``Op``, from the families of operators."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

from trilane.runtime.errors import InvalidArgumentError
from trilane.workers.compute.builder.arithmetic import ArithmeticOperators
from trilane.workers.compute.builder.movement import MovementOperators
from trilane.workers.compute.builder.recorder import Recorder
from trilane.workers.compute.builder.recurrences import RecurrentOperators
from trilane.workers.compute.builder.registry import DEFINITIONS
from trilane.workers.compute.builder.spatial import SpatialOperators
from trilane.workers.compute.builder.unary import UnaryOperators

if TYPE_CHECKING:

    class _Members(enum.EnumType):
        def __getattr__(cls, name: str) -> Op: ...

    class Op(enum.IntEnum, metaclass=_Members): ...

else:
    _numbers = {name.upper(): definition.number for name, definition in DEFINITIONS.items()}
    Op = enum.IntEnum("Op", sorted(_numbers.items(), key=lambda item: item[1]), module=__name__)
    Op.__doc__ = "The operators of ``Graph``. Those up to 32 are numbered as in Android's NNAPI."


class Graph(
    Recorder,
    SpatialOperators,
    ArithmeticOperators,
    UnaryOperators,
    MovementOperators,
    RecurrentOperators,
):
    """A model, built call by call, for ``client.load``. Each call checks its types and shapes.

    >>> graph = Graph()
    >>> image = graph.input("image", (None, 28, 28, 1))
    >>> features = graph.conv(image, weights, bias, padding="same", activation="relu")
    >>> graph.output("mean", graph.mean(features, [1, 2]))
    """

    def apply(self, op: Op | int | str, /, *operands: Any, **options: Any) -> Any:
        """Call the method of an operator that is given by its number or its name."""
        try:
            member = Op[op.upper()] if isinstance(op, str) else Op(op)
        except (KeyError, ValueError):
            raise InvalidArgumentError(f"there is no operator {op!r}; see trilane.Op.") from None
        return getattr(self, member.name.lower())(*operands, **options)
