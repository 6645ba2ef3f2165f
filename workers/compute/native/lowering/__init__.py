"""Chooses native steps and their kernels for the nodes of a graph, and packs their weights.

``selection`` is the entry point, and takes a graph through these stages:

1. ``preparation``, with ``transposed``, rewrites the graph into forms that have kernels.
2. ``fusion`` groups elementwise nodes.
3. The ``families``, which ``registry`` lists, build the steps. Those that multiply matrices share
   ``tiling``. A node that no family accepts keeps its numpy kernel.
4. ``bands`` joins the steps on an image that exceeds the cache.

``coverage`` estimates how much of a graph's work would be native, without compiling it.

This package may import the rest of ``native``, and ``passes``, ``ir`` and ``ops``.
"""
