"""Trilane: an inference daemon whose urgent requests suspend running background work.

>>> with trilane.connect() as client:
...     model = client.load("detector.onnx", priority="high", timeout_ms=100)
...     boxes, scores = model.run(frame)

This package holds only the public names and the command line. It may import every other part of
Trilane, and loads most names on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from trilane.runtime import VERSION as __version__  # noqa: N811
from trilane.runtime.constraints import DropMode, NotiMode, Priority, RequestStatus
from trilane.runtime.errors import (
    DroppedError,
    InvalidArgumentError,
    InvalidDataError,
    InvalidModelError,
    NotSupportedError,
    OperationFailedError,
    PermissionDeniedError,
    RequestTimeoutError,
    ResourceExhaustedError,
    TrilaneError,
    UnavailableError,
)

if TYPE_CHECKING:
    from trilane import aio, backend
    from trilane.clients.buffer import Buffer
    from trilane.clients.requests.job import Job
    from trilane.clients.result import Result
    from trilane.clients.sync.client import (
        Burst,
        Client,
        Model,
        Request,
        Session,
        Stream,
        connect,
        embedded,
    )
    from trilane.clients.tensor_info import TensorInfo
    from trilane.runtime.reports import Device, Profile, Verdict
    from trilane.runtime.tensors import TensorSpec
    from trilane.workers.compute.builder.graph import Graph, Op
    from trilane.workers.compute.builder.tensor import Tensor

__all__ = [
    "Buffer",
    "Burst",
    "Client",
    "Device",
    "DropMode",
    "DroppedError",
    "Graph",
    "InvalidArgumentError",
    "InvalidDataError",
    "InvalidModelError",
    "Job",
    "Model",
    "NotSupportedError",
    "NotiMode",
    "Op",
    "OperationFailedError",
    "PermissionDeniedError",
    "Priority",
    "Profile",
    "Request",
    "RequestStatus",
    "RequestTimeoutError",
    "ResourceExhaustedError",
    "Result",
    "Session",
    "Stream",
    "Tensor",
    "TensorInfo",
    "TensorSpec",
    "TrilaneError",
    "UnavailableError",
    "Verdict",
    "__version__",
    "aio",
    "backend",
    "connect",
    "embedded",
]

# The daemon's processes import this package too, and the broker has no use for numpy.
_HOMES = {
    "Buffer": "trilane.clients.buffer",
    "Burst": "trilane.clients.sync.client",
    "Client": "trilane.clients.sync.client",
    "Device": "trilane.runtime.reports",
    "Graph": "trilane.workers.compute.builder.graph",
    "Job": "trilane.clients.requests.job",
    "Model": "trilane.clients.sync.client",
    "Op": "trilane.workers.compute.builder.graph",
    "Profile": "trilane.runtime.reports",
    "Request": "trilane.clients.sync.client",
    "Result": "trilane.clients.result",
    "Session": "trilane.clients.sync.client",
    "Stream": "trilane.clients.sync.client",
    "Tensor": "trilane.workers.compute.builder.tensor",
    "TensorInfo": "trilane.clients.tensor_info",
    "TensorSpec": "trilane.runtime.tensors",
    "Verdict": "trilane.runtime.reports",
    "connect": "trilane.clients.sync.client",
    "embedded": "trilane.clients.sync.client",
}

if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name in ("aio", "backend", "dask"):
            return importlib.import_module(f"trilane.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'trilane' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
