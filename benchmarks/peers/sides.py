"""Each server through its usual Python client. A side can be sent to another process."""

from __future__ import annotations

import contextlib
import http.client
import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import ClassVar, TypeAlias

import numpy as np
import psutil

import trilane
from trilane.runtime.tensors import Array

HOST = "127.0.0.1"
TINY = np.arange(4, dtype=np.float32)

Call: TypeAlias = Callable[[Array], Array]
"""From a vector of floats to another. It belongs to one thread."""


@dataclass(frozen=True)
class Side(ABC):
    pid: int = field(default=0, kw_only=True)
    """Of the process that was started, and from which the server's others descend."""
    name: ClassVar[str]
    identities: ClassVar[tuple[str, ...]] = ("identity_one", "identity_each", "identity_batched")
    """The configurations of the identity model, of which the best counts."""

    @abstractmethod
    def call(self, route: str) -> Call: ...

    def processes(self) -> tuple[list[int], list[int]]:
        """Return the processes through which every request passes, and then the workers."""
        return [self.pid], [
            child.pid for child in psutil.Process(self.pid).children(recursive=True)
        ]

    def answers(self) -> bool:
        with contextlib.suppress(Exception):
            return all(self.call(route)(TINY).size for route in (*self.identities, "work", "niced"))
        return False


@dataclass(frozen=True)
class Trilane(Side):
    address: str
    name = "Trilane"
    identities = ("identity",)

    def call(self, route: str) -> Call:
        """A route is a model's name, and after a colon its priority."""
        name, _, priority = route.partition(":")
        run = self.client().model(name, priority=priority or "mid", timeout_ms=60_000).run
        return lambda x: run(x)[0]

    def client(self) -> trilane.Client:
        return _connect(self.address)


_connect = cache(trilane.connect)


@dataclass(frozen=True)
class Mosec(Side):
    port: int
    name = "mosec"

    def call(self, route: str) -> Call:
        connection = http.client.HTTPConnection(HOST, self.port)

        def post(x: Array) -> Array:
            connection.request("POST", f"/{route}", x.tobytes())
            response = connection.getresponse()
            body = response.read()
            assert response.status == 200, body
            return np.frombuffer(body, np.float32)

        return post

    def processes(self) -> tuple[list[int], list[int]]:
        """Its HTTP server is a program of its own, beside the workers."""
        first, others = super().processes()
        server = [pid for pid in others if psutil.Process(pid).name() == "mosec"]
        return first + server, [pid for pid in others if pid not in server]


@dataclass(frozen=True)
class Triton(Side):
    """Any server of the Open Inference Protocol. A route may have a priority after a colon."""

    port: int
    name = "Triton"
    transport: ClassVar[str] = "HTTP"

    def call(self, route: str) -> Call:
        triton = importlib.import_module(f"tritonclient.{self.transport.lower()}")
        client = triton.InferenceServerClient(f"{HOST}:{self.port}")
        model, _, priority = route.partition(":")

        def infer(x: Array) -> Array:
            tensor = triton.InferInput("x", [1, x.size], "FP32").set_data_from_numpy(x[None])
            return client.infer(model, [tensor], priority=int(priority or 0)).as_numpy("y")[0]

        return infer

    @contextlib.contextmanager
    def in_shared_memory(self, route: str, x: Array) -> Iterator[Callable[[], object]]:
        """Give a call whose tensors are in Triton's shared memory already, and stay there."""
        import tritonclient.http as triton
        from tritonclient.utils import shared_memory

        client = triton.InferenceServerClient(f"{HOST}:{self.port}")
        tensors = triton.InferInput("x", [1, x.size], "FP32"), triton.InferRequestedOutput("y")
        with contextlib.ExitStack() as stack:
            for tensor in tensors:
                name = f"benchmark-{os.getpid()}-{route}-{tensor.name()}"
                region = shared_memory.create_shared_memory_region(name, f"/{name}", x.nbytes)
                stack.callback(shared_memory.destroy_shared_memory_region, region)
                client.register_system_shared_memory(name, f"/{name}", x.nbytes)
                stack.callback(client.unregister_system_shared_memory, name)
                tensor.set_shared_memory(name, x.nbytes)
                if tensor is tensors[0]:
                    shared_memory.set_shared_memory_region(region, [x])
            call = partial(client.infer, route, tensors[:1], outputs=tensors[1:])
            call()
            assert (shared_memory.get_contents_as_numpy(region, np.float32, [x.size]) == x).all()
            yield call


class TritonOverGrpc(Triton):
    name, transport = "Triton, over gRPC", "gRPC"


@dataclass(frozen=True)
class Gateway(Triton):
    daemon: Trilane
    name = "Trilane's gateway"
    identities = ("identity_rows",)

    def processes(self) -> tuple[list[int], list[int]]:
        (first, others), (broker, workers) = super().processes(), self.daemon.processes()
        return [*first, *others, *broker], workers


class GatewayOverGrpc(Gateway):
    name, transport = "Trilane's gateway, over gRPC", "gRPC"
