"""Trilane for asyncio. Errors, enumerations, results and buffers are those of ``trilane``.

>>> async with trilane.aio.connect() as client:
...     model = await client.load("detector.onnx", priority="high")
...     boxes, scores = await model.run(frame)
"""

from trilane.clients.aio.client import (
    Burst,
    Client,
    Model,
    Request,
    Session,
    Stream,
    connect,
    embedded,
)
from trilane.clients.aio.waiter import Job

__all__ = ["Burst", "Client", "Job", "Model", "Request", "Session", "Stream", "connect", "embedded"]
