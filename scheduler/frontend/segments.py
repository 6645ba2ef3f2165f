"""The shared memory that clients have attached."""

from __future__ import annotations

from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError
from trilane.runtime.protocol.client import FileRange
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd, format_size
from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.state import Client, Segment


class Segments:
    """Registers them within the limits, and releases each after its last open request."""

    def __init__(self, settings: Settings, lanes: Lanes) -> None:
        self._settings = settings
        self._lanes = lanes

    def attach(self, app: Client, segment_id: int, window: FileRange | None, fd: Fd | None) -> None:
        """Clients are told the limits and keep to them, so a refusal ends the connection."""
        settings = self._settings
        # To ask anything of a stranger's file system could take any time, so only workers do.
        size = 0 if window and fd else shm.sealed_size(fd)
        assert fd is not None
        if segment_id in app.segments:
            raise InvalidArgumentError(f"segment {segment_id} is attached already.")
        if len(app.segments) >= settings.max_client_buffers:
            raise ResourceExhaustedError(
                f"this client holds {len(app.segments)} segments of shared memory, "
                "which is the daemon's max_client_buffers."
            )
        total = app.allocated_bytes - app.freed_bytes + size
        if total > settings.max_client_memory_mb * MIB:
            raise ResourceExhaustedError(
                f"{format_size(total)} of shared memory is over the daemon's "
                f"max_client_memory_mb of {settings.max_client_memory_mb}."
            )
        app.segments[segment_id] = Segment(segment_id, fd, size, window)
        app.allocated_bytes += size

    def detach(self, app: Client, segment_id: int) -> None:
        if segment := app.segments.get(segment_id):
            segment.closed = True
            self.release(app, segment)

    def release(self, app: Client, segment: Segment) -> None:
        """If it is closed and unused."""
        if segment.closed and not segment.users:
            del app.segments[segment.id]
            app.freed_bytes += segment.size
            self._lanes.drop_segment(app.id, segment.id)
