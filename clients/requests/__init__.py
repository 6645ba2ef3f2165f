"""A request's life in the client, from its arguments to its result; and maps, streams and bursts.

Both interfaces share this code, which waits through a ``Waiter``. It may import ``models``,
``transport``, ``memory``, ``buffer`` and ``result``, but neither interface.
"""
