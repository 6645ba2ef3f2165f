"""Tests that what worked with a release still works: names, flags, stats, messages and files.

Each ``release*`` folder was recorded from that release by ``record.py``, and is never edited. The
tests allow additions, and fail on whatever is removed or changed.
"""
