"""Which users may connect, how many clients each may have, and its highest priority."""

from __future__ import annotations

import grp
import pwd

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority
from trilane.runtime.errors import InvalidArgumentError


def group_id(settings: Settings) -> int | None:
    """Return the id of the group with which the daemon is shared, if it is."""
    if settings.group is None:
        return None
    name = str(settings.group)
    try:
        return int(name) if _is_id(name) else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise InvalidArgumentError(f"bad setting 'group': there is no group {name!r}.") from None


def max_user_clients(settings: Settings) -> int:
    """Return how many clients one user may have. A shared daemon keeps half for the others."""
    default = settings.max_clients if settings.group is None else max(settings.max_clients // 2, 1)
    return settings.max_user_clients or default


class PriorityLimits:
    """The highest priority of each user.

    Names are looked up once, at the start, since a directory service could block the broker.
    """

    def __init__(self, settings: Settings) -> None:
        self._default = Priority[settings.max_priority.upper()]
        self._by_uid = {
            _user_id(user): Priority[priority.upper()]
            for user, priority in settings.user_priority.items()
        }

    def of(self, uid: int) -> Priority:
        return self._by_uid.get(uid, self._default)


def _user_id(name: str) -> int:
    try:
        return int(name) if _is_id(name) else pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        raise InvalidArgumentError(
            f"bad setting 'user_priority': there is no user {name!r}."
        ) from None


def _is_id(name: str) -> bool:
    return name.isdecimal() and int(name) < 2**32 - 1
