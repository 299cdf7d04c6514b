"""The current user, whose name is recorded with each decision."""

import getpass


def login_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        return None
