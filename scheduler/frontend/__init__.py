"""What faces clients: their connections, their shared memory, and the checks on their requests.

It may import ``io``, ``state``, ``errors`` and ``processes``. ``connections`` alone calls the
broker.
"""
