"""The processes that compile and run models, and the fork server that starts them.

It may import ``runtime``, and never the clients or the scheduler.
"""
