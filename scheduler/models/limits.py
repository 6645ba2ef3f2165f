"""The checks that a client's load or query must pass."""

from __future__ import annotations

from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError
from trilane.runtime.protocol.client import Load, ModelQuery, PinVersion, QuerySupport, Use
from trilane.runtime.protocol.worker import Compiled
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd, format_size
from trilane.scheduler.errors import too_high
from trilane.scheduler.models.references import InstalledRef, conversions_of
from trilane.scheduler.state import Client, ModelRef

MAX_PINS = 16384


def check_is_unused(client: Client, model_id: int) -> None:
    """Raise if the client reuses an id. That is its own fault, and ends its connection."""
    if model_id in client.models:
        raise InvalidArgumentError(f"model {model_id} is loaded already.")


def size_of(query: ModelQuery, source: Fd | None) -> int:
    if isinstance(query, Load) and query.if_known and source is not None:
        return query.size  # The file is the client's own, and its file system could block us.
    has_file = isinstance(query, Load | QuerySupport)
    return shm.sealed_size(source, frozen=True) if has_file else 0


def check(settings: Settings, client: Client, query: ModelQuery, size: int) -> None:
    """Raise if the client may not have this model, or has no room for it."""
    if isinstance(query, PinVersion):
        if len(client.pins) >= MAX_PINS:
            raise ResourceExhaustedError(
                f"this client has {MAX_PINS} sessions on installed models. Close one first."
            )
        return
    for priority in query.warm if isinstance(query, Load | Use) else ():
        if priority > client.max_priority:
            raise too_high(client, priority)
    cap = query.max_cores if isinstance(query, Load | Use) else None
    if cap is not None and cap < settings.cores_per_worker:
        raise InvalidArgumentError(
            f"max_cores is {cap}, but each request takes {settings.cores_per_worker}, which "
            "is the daemon's cores_per_worker."
        )
    if (count := len(client.models) - len(client.pins)) >= settings.max_client_models:
        raise ResourceExhaustedError(
            f"this client has {count} models loaded, which is the daemon's "
            "max_client_models. Close one first."
        )
    if size > settings.max_model_mb * MIB:
        raise ResourceExhaustedError(
            f"its {format_size(size)} are over the daemon's max_model_mb of "
            f"{settings.max_model_mb}."
        )
    held = {ref.model for ref in client.models.values() if _is_its_own(ref)} if size else ()
    total = size + sum(model.size for model in held)
    if total > settings.max_client_models_mb * MIB:
        raise ResourceExhaustedError(
            f"this client's models would take {format_size(total)}, over the daemon's "
            f"max_client_models_mb of {settings.max_client_models_mb}. Close one first."
        )


def obstacle_to_batches(ref: ModelRef, compiled: Compiled) -> InvalidArgumentError | None:
    """Say why a model cannot have its ``max_batch``, if its tensors show that already."""
    if ref.max_batch <= 1:
        return None
    resizes = compiled.device == "litert" and all(spec.aliases for spec in compiled.inputs)
    for side, specs in (("input", compiled.inputs), ("output", compiled.outputs)):
        for spec in specs:
            if spec.shape == () or (spec.shape and spec.shape[0] is not None and not resizes):
                return InvalidArgumentError(
                    f"max_batch needs a row for each request along the first axis, and the {side} "
                    f"{spec.name!r} has the shape {spec.shape}. Export the model with a first axis "
                    "of any size, or leave max_batch out."
                )
    return None


def _is_its_own(ref: ModelRef) -> bool:
    """Whether a model counts as the client's. With conversions, workers load it a second time."""
    if isinstance(ref, InstalledRef):
        return conversions_of(ref.use) is not None
    return not ref.model.installed
