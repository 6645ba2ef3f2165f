"""Frigate's three requests, and their replies. Each request starts with a header in JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from trilane.runtime.errors import InvalidDataError
from trilane.runtime.tensors import Array

MAX_DETECTIONS = 20
_ROW_LENGTH = 6
_MAX_HEADER_BYTES = 2**16

READY = msgspec.json.encode({"model_available": True, "model_loaded": True})
NO_DETECTIONS = np.zeros((MAX_DETECTIONS, _ROW_LENGTH), np.float32).tobytes()


@dataclass(frozen=True)
class Handshake:
    """Asks whether a model is ready. Its name is only ever shown, and is never used as a path."""

    model_name: object


@dataclass(frozen=True)
class Upload:
    """Brings a model's file."""

    content: memoryview


@dataclass(frozen=True)
class Frame:
    """Brings a picture in which to detect objects."""

    pixels: Array
    model_type: str


class _FrameHeader(msgspec.Struct):
    shape: tuple[int, int, int, int]
    dtype: Literal["uint8", "float32"]
    model_type: str


def parse(parts: Sequence[memoryview]) -> Handshake | Upload | Frame:
    """Read a request from the parts of its message, without copying its pixels."""
    try:
        if not parts or len(parts[0]) > _MAX_HEADER_BYTES:
            raise ValueError("its header is missing, or is over 64 KiB")
        # Unlike msgspec, json takes the lone surrogates that Python writes for an odd file name.
        header = json.loads(bytes(parts[0]))
        if not isinstance(header, dict):
            raise ValueError("its header is not a JSON object")
        if header.get("model_request"):
            return Handshake(header.get("model_name"))
        if header.get("model_data"):
            return Upload(parts[1] if len(parts) == 2 else memoryview(b""))
        return _frame(msgspec.convert(header, _FrameHeader), parts[1:])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InvalidDataError(f"the message is malformed: {error!s:.200}.") from None


def _frame(header: _FrameHeader, rest: Sequence[memoryview]) -> Frame:
    if len(rest) != 1:
        raise ValueError(f"a frame has 1 part after its header, got {len(rest)}")
    if min(header.shape) < 1:
        raise ValueError(f"{header.shape} is not the shape of a picture")
    return Frame(np.frombuffer(rest[0], header.dtype).reshape(header.shape), header.model_type)


def upload_reply(accepted: bool) -> bytes:
    return msgspec.json.encode({"model_saved": accepted, "model_loaded": accepted})


def detections_reply(rows: Array) -> bytes:
    """Pad up to ``MAX_DETECTIONS`` rows with zeros."""
    return rows.astype(np.float32).tobytes().ljust(len(NO_DETECTIONS), b"\0")
