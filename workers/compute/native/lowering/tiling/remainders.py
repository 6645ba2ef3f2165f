"""Keeps products of bytes exact on an instruction that adds pairs of them in 16 bits.

Such a sum can saturate only if its two weights add up to more than 128 in magnitude, which is rare
in trained weights. A step of a panel that has such a pair is split: half of each weight stays, and
the rest is a *remainder* at the panel's end. A remainder is a row that starts with its step's
number plus 1, and then a row of weights. A row that starts with 0 ends the list.
"""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array

MOST_REMAINDERS = 0.12
"""Beyond this share of the steps, it is faster to widen the bytes to 16 bits."""


def _steps(panels: Array, width: int) -> Array:
    """View the weights that follow a panel's first row as (..., step, byte)."""
    return panels.view(np.int8).reshape(*panels.shape[:-1], -1, 4 * width)[..., 1:, :]


def saturating_steps(panels: Array, width: int) -> Array:
    """Tell for each step of each panel whether it has a pair of weights that could saturate."""
    steps = _steps(panels, width)
    return np.asarray((abs(steps[..., ::2].astype(np.int16) + steps[..., 1::2]) > 128).any(-1))


def with_remainders(panels: Array, width: int, saturating: Array) -> Array:
    """Split these steps of the panels, which are (group, panel, bytes)."""
    room = 2 * int(saturating.sum(-1).max()) + 1
    longer = np.pad(panels, ((0, 0), (0, 0), (0, room * 4 * width)))
    rows, (groups, numbers, steps) = _steps(longer, width), saturating.nonzero()
    places = saturating.shape[-1] + 2 * (saturating.cumsum(-1)[saturating] - 1)
    whole = rows[groups, numbers, steps]
    rows[groups, numbers, steps] = whole >> 1
    rows.view(np.int32)[groups, numbers, places, 0] = steps + 1
    rows[groups, numbers, places + 1] = whole - (whole >> 1)
    return longer
