"""Everything that runs in a client's process. Of Trilane, it may import only ``runtime``.

From the bottom up: ``memory``, ``transport``, ``models`` and ``requests`` do the work; ``base``
holds what the public classes share; ``sync`` and ``aio`` are the two public interfaces; and
``gateway``, ``frigate``, ``cluster`` and ``loadgen`` are programs built on those. ``monitor`` reads
the stats. ``c`` holds the client for C and C++, which is one header.
"""
