"""The broker's handles on other processes: fork servers, and the workers that fork from them.

Nothing here decides what a worker does. It may import ``io``, ``state`` and the deciders' events.
"""
