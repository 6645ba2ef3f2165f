"""The backends that models run on, which users know as devices, and the interface of one.

It may import ``workers.compute`` and ``runtime``. An engine is imported only inside functions.
"""
