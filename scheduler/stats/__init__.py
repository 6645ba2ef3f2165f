"""What the stats socket serves: counters, the report and traces.

The broker feeds ``counters`` and ``trace``, which may import ``state`` and the layers below it.
``report`` may import the broker too, and reads any of its state.
"""
