"""The interface for what an operator installs: devices, custom operators and models in Python.

A device is a ``Backend``, and an operator for the compute core is a ``CustomOperator``. Either is
found by an entry point in the group ``trilane.backends``, or by ``trilane serve --backend
module:Class``.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from trilane.runtime.reports import Performance, Timing
from trilane.runtime.tensors import Signature
from trilane.workers.backends.base import Backend, Checkpoint, Executable
from trilane.workers.backends.context import CONTEXT, checkpoint
from trilane.workers.backends.function import Function
from trilane.workers.backends.source import MissingSidecarsError, ModelSource
from trilane.workers.compute.importers.refusals import UnsupportedNodesError
from trilane.workers.compute.ops.custom import CustomOperator

if TYPE_CHECKING:
    from trilane.clients.sync.calls import CalledModel
    from trilane.clients.tensor_info import Infos

__all__ = [
    "Backend",
    "Checkpoint",
    "CustomOperator",
    "Executable",
    "Function",
    "MissingSidecarsError",
    "ModelSource",
    "Performance",
    "Signature",
    "Timing",
    "UnsupportedNodesError",
    "checkpoint",
    "model",
]


def model(name: str, *, input_info: Infos = None, output_info: Infos = None) -> CalledModel:
    """Return another installed model, whose ``run`` and ``map`` work inside a request.

    Its calls have that request's priority, deadline and app, and end if the request does.
    """
    from trilane.clients.sync.calls import CalledModel  # Few workers need a client.

    return CalledModel(name, input_info, output_info, CONTEXT)
