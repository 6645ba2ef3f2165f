"""Finding or starting a daemon, and exchanging messages with it across its restarts.

Of the rest of ``clients``, it may import only ``memory``.
"""
