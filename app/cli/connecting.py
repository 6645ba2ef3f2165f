"""Reaching a daemon and a model, for the commands that need them."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import Any, Unpack

from trilane.cli.inputs import given_or_random, parse_inputs
from trilane.cli.render.text import note
from trilane.clients.requests.arguments import in_order
from trilane.clients.sync.client import Client, Model, connect, embedded
from trilane.runtime.constraints import Overrides
from trilane.runtime.errors import InvalidArgumentError, UnavailableError
from trilane.runtime.tensors import Array


def connect_or_embed(arguments: argparse.Namespace, **settings: Any) -> Client:
    """Connect to the daemon, or if none is up start an embedded one with these settings.

    A daemon that was asked for by ``--address`` is never replaced in this way.
    """
    name = f"trilane {arguments.command}"
    try:
        return connect(arguments.address, name=name)
    except UnavailableError:
        if arguments.address is not None:
            raise
    note("No daemon is up, so this run has an embedded one.")
    return embedded(name=name, **settings)


def find_model(
    client: Client,
    given: str,
    device: str,
    signature: str | None,
    max_cores: int | None = None,
    max_batch: int = 1,
    **constraints: Unpack[Overrides],
) -> Model:
    """Load a file, or the installed model of that name if there is no such file."""
    if not os.path.lexists(os.path.expanduser(given)) and given in client.stats()["installed"]:
        model = use_installed(client, given, signature, max_cores, max_batch, **constraints)
        if device not in ("auto", model.device):
            note(f"{given!r} is installed on {model.device!r}, so it does not run on {device!r}.")
        return model
    return client.load(
        given,
        device=device,
        signature=signature,
        max_cores=max_cores,
        max_batch=max_batch,
        **constraints,
    )


def use_installed(
    client: Client,
    name: str,
    signature: str | None,
    max_cores: int | None,
    max_batch: int,
    **constraints: Unpack[Overrides],
) -> Model:
    if signature is not None:
        raise InvalidArgumentError(f"{name!r} is an installed model, and a signature needs a file.")
    return client.model(name, max_cores=max_cores, max_batch=max_batch, **constraints)


@contextlib.contextmanager
def one_request(arguments: argparse.Namespace) -> Iterator[tuple[Model, list[Array]]]:
    """Give the model and the inputs that the flags of ``run`` and ``profile`` describe."""
    with connect_or_embed(arguments, cores=1) as client:
        constraints = Overrides(priority=arguments.priority, timeout_ms=arguments.timeout_ms)
        model = find_model(
            client, arguments.model, arguments.device, arguments.signature, **constraints
        )
        given = parse_inputs(model, arguments.input)
        if not given:
            note("No --input was given, so the inputs are random.")
        elif model.outputs:
            in_order(model.name, model.inputs, given)  # This refuses a missing input.
        yield model, given_or_random(model, given, arguments.model)
