"""The shared memory that clients have attached."""

from __future__ import annotations

import os

from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError
from trilane.runtime.protocol.records import FileRange
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd, format_size
from trilane.scheduler.processes.workers import WorkerProcesses
from trilane.scheduler.state import Client, Segment


class Segments:
    """Attaches segments within the limits, and releases each after its last open request."""

    def __init__(self, settings: Settings, processes: WorkerProcesses) -> None:
        self._settings = settings
        self._processes = processes

    def attach(
        self, client: Client, segment_id: int, file_range: FileRange | None, fd: Fd | None
    ) -> None:
        """Add a segment. Clients know the limits and keep to them, so a refusal disconnects."""
        settings = self._settings
        # An imported file's file system could block the broker, so only workers examine it.
        size = 0 if file_range and fd else shm.sealed_size(fd)
        assert fd is not None
        if known := client.segments.get(segment_id):
            is_same = known.file_range == file_range and not known.closed
            if is_same and (file_range or os.path.sameopenfile(known.fd.number, fd.number)):
                return  # A client that was interrupted cannot know whether its message went.
            raise InvalidArgumentError(f"segment {segment_id} is attached already.")
        if len(client.segments) >= settings.max_client_buffers:
            raise ResourceExhaustedError(
                f"this client holds {len(client.segments)} segments of shared memory, "
                "which is the daemon's max_client_buffers."
            )
        total = client.attached_bytes + size
        if total > settings.max_client_memory_mb * MIB:
            raise ResourceExhaustedError(
                f"{format_size(total)} of shared memory is over the daemon's "
                f"max_client_memory_mb of {settings.max_client_memory_mb}."
            )
        client.segments[segment_id] = Segment(segment_id, client, fd, size, file_range)
        client.attached_bytes += size
        client.allocated_bytes += size

    def detach(self, client: Client, segment_id: int) -> None:
        if segment := client.segments.get(segment_id):
            segment.closed = True
            self.release(segment)

    def release(self, segment: Segment) -> None:
        """Have the workers unmap the segment, once it is closed and no request uses it."""
        if segment.closed and not segment.users:
            del segment.client.segments[segment.id]
            segment.client.attached_bytes -= segment.size
            self._processes.unmap(segment)
            segment.drop_holder()
