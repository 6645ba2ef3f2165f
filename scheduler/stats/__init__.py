"""What the stats socket serves: counters, the report and traces.

The broker feeds ``counters`` and ``trace``. ``report`` may read any of the broker's state, and
changes none.
"""
