"""The blocking interface, which ``trilane`` exports: its public classes, and how they wait.

It may import ``base`` and what lies below that, but not ``aio`` or ``asyncio``.
"""
