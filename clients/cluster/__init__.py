"""Trilane on the machines of a Dask cluster, which ``trilane.dask`` exports.

It may import both interfaces, and is the only package that may import ``distributed``.
"""
