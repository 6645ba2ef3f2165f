"""Sessions: requests whose state stays in shared memory, from each step to the next.

Both interfaces share this code. It may import ``requests``, and whatever that may.
"""
