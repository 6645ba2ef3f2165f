"""The threads over which one run spreads: its owner, which walks the table, and helpers.

``phases`` describes the work that they share, ``board`` the memory through which they share it,
``helper`` one thread, and ``roster`` which helper runs where. The native half of all this is in
``kernels/sharing.py``.
"""

from trilane.workers.compute.native.team.roster import Team

TEAM = Team()
"""The process's one team, which serves all its models."""
