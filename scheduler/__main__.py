"""An embedded daemon, started by a client with a socket to its owner and settings as JSON."""

from __future__ import annotations

import contextlib
import shutil
import socket
import sys

import msgspec

from trilane.runtime.config.settings import Settings
from trilane.runtime.errors import TrilaneError
from trilane.runtime.protocol.channel import encode
from trilane.runtime.protocol.client import Disconnect, Started
from trilane.runtime.protocol.records import Failure
from trilane.runtime.system import linux
from trilane.scheduler.daemon import serve


def main(owner_fd: str, settings_json: str, *temporary_directories: str) -> None:
    linux.set_process_name("trilane")
    settings = msgspec.json.decode(settings_json, type=Settings)
    owner = socket.socket(fileno=int(owner_fd))

    def tell(message: Started | Disconnect) -> None:
        with contextlib.suppress(ConnectionError):
            owner.send(encode(message))

    try:
        serve(settings, lambda *_: tell(Started()), owner=owner)
    except TrilaneError as error:
        tell(Disconnect(Failure.of(error)))
    finally:
        for directory in temporary_directories:
            shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
