"""Checking that an engine has put a model on its accelerator, and not quietly on the CPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from trilane.runtime.config.accelerators import Accelerator
from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.refusals import UnsupportedNodesError

_MOST_NAMED = 8


class MissingProviderError(NotSupportedError):
    """An accelerator's provider, library or hardware is not there. The text follows its name."""


class Node(NamedTuple):
    """A node of either engine's graph."""

    name: str
    operator: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]


def shape_nodes(nodes: Sequence[Node], given: Iterable[Hashable]) -> set[str]:
    """Name the nodes that depend only on constants and on shapes, and on no tensor in ``given``.

    Providers leave these to the CPU on purpose, since that is where their results are needed.
    """
    readers = defaultdict(list)
    for node in nodes:
        if node.operator.lower() not in ("shape", "size"):
            for tensor in node.inputs:
                readers[tensor].append(node)
    pending = [node for node in nodes if not node.inputs and node.operator != "Constant"]
    pending += [node for tensor in given for node in readers.pop(tensor, ())]
    names = {node.name for node in nodes}
    while pending:
        names.discard((node := pending.pop()).name)
        pending += [reader for tensor in node.outputs for reader in readers.pop(tensor, ())]
    return names


def check(name: str, table: Accelerator, *, takes_any: bool, left: Mapping[str, str]) -> None:
    """Refuse a model that stays on the CPU. ``left`` has the operator of each node that does."""
    subject = f"the accelerator {name!r} ({table.provider})"
    if not takes_any:
        raise NotSupportedError(
            f"{subject} takes none of the model's nodes, so all would run on the CPU. "
            f"Load it with device={table.backend!r} for that."
        )
    if left and not table.partial:
        named = [f"{node!r} ({operator})" for node, operator in left.items()]
        more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
        raise UnsupportedNodesError(
            f"{subject} leaves nodes to the CPU: {', '.join(named[:_MOST_NAMED])}{more}. "
            f"`partial = true` in [accelerator.{name}] allows that.",
            {node: f"{subject} leaves this {kind} to the CPU" for node, kind in left.items()},
        )
