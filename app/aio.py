"""Trilane for asyncio. Errors, enumerations, results and buffers are those of ``trilane``.

>>> async with trilane.aio.connect() as client:
...     model = await client.load("detector.onnx", priority="high")
...     boxes, scores = await model.run(frame)
"""

from trilane.clients.aio.client import Client, Model, connect, embedded
from trilane.clients.aio.job import Job
from trilane.clients.aio.realtime import Burst, Request, Stream

__all__ = ["Burst", "Client", "Job", "Model", "Request", "Stream", "connect", "embedded"]
