"""Running the gateway, until SIGTERM or SIGINT."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping
from functools import partial

import uvicorn

from trilane.clients.aio.client import Client
from trilane.clients.aio.waiter import in_thread
from trilane.clients.gateway.routes import Gateway, GatewayOptions
from trilane.clients.transport.endpoint import connect
from trilane.runtime.errors import InvalidArgumentError

MAX_CONNECTIONS = 1024
_DRAIN_S = 5
_KEEP_ALIVE_S = 75  # above that of common load balancers, so that they close first


async def serve(
    address: str | None,
    place: tuple[str, int],
    models: Mapping[str, str],
    options: GatewayOptions,
    on_ready: Callable[[str], None],
) -> None:
    """Load the models and serve on ``place``, a host and a port. ``on_ready`` gets the URL."""
    endpoint = await in_thread(partial(connect, address, "gateway"))
    async with Client(endpoint):
        gateway = Gateway(endpoint, options)
        for name, path in models.items():
            await gateway.load(name, path)
        config = uvicorn.Config(
            gateway.application(),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_DRAIN_S,
        )
        with _listen(*place) as listener:
            host, port = listener.getsockname()[:2]
            on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            await uvicorn.Server(config).serve([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        raise InvalidArgumentError(f"cannot listen on {host!r}, port {port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which connections inherit
    return listener
