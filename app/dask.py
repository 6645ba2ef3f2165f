"""Trilane on a Dask cluster: a daemon on each machine, and requests spread over them.

>>> with trilane.dask.connect(dask_client) as cluster:
...     model = cluster.load("detector.onnx")
...     results = list(model.map(frames, priority="low"))
"""

from trilane.clients.cluster.client import Client, Model, connect
from trilane.clients.cluster.plugins import Plugin

__all__ = ["Client", "Model", "Plugin", "connect"]
