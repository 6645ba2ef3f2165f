"""Running a command as another user, which only root can do."""


def as_user(uid, groups=()):
    """A prefix for the command.

    The user keeps one capability, to read files, since Python and the checkout may lie in root's
    home. It grants nothing that Trilane could use: no signals, no priorities, no sockets.
    """
    return [
        "setpriv",
        f"--reuid={uid}",
        f"--regid={uid}",
        f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups",
        "--inh-caps=-all,+dac_read_search",
        "--ambient-caps=-all,+dac_read_search",
    ]
