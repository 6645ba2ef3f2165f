"""Trilane for asyncio. Errors, enumerations, results and buffers are those of ``trilane``.

>>> async with trilane.aio.connect() as client:
...     model = await client.load("detector.onnx", priority="high")
...     boxes, scores = await model.run(frame)
"""

from trilane.clients.async_job import Job
from trilane.clients.async_realtime import Burst, Request, Stream
from trilane.clients.asynchronous import Client, Model, connect, embedded

__all__ = ["Burst", "Client", "Job", "Model", "Request", "Stream", "connect", "embedded"]
