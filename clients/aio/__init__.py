"""The asyncio interface, which ``trilane.aio`` exports: its public classes, and how they wait.

It may import ``base`` and what lies below that, but not ``sync``.
"""
