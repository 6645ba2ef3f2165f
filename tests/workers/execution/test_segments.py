import errno
import fcntl
import os

import pytest

from trilane.runtime.protocol.records import FileRange
from trilane.runtime.system import shm
from trilane.workers.execution.segments import Imported


def test_a_dma_bufs_sync_is_repeated_after_eintr_and_eagain_only(monkeypatch):
    """No driver can be made to return these, so the kernel's answers are stand-ins."""
    answers = [errno.EINTR, errno.EAGAIN, 0, errno.EAGAIN, 0, errno.EINVAL]

    def ioctl(*_):
        if code := answers.pop(0):
            raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "readlink", lambda _: "/dmabuf:camera")
        segment = Imported(shm.allocate("test", 64), FileRange(0, 64))
    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    segment.begin_access()
    assert len(answers) == 3
    segment.end_access()
    with pytest.raises(OSError, match="Invalid argument"):
        segment.begin_access()
