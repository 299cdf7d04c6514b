"""Chooses the file that a Run is exported to."""

import os
import re

from purra.core.values.errors import invalid
from purra.operations.lookup import location_of
from purra.repositories.protocol import RunRepository


def file_name(run_id: str) -> str:
    # An id may hold anything that is printable, such as "../", or start like an option.
    return re.sub(r"[^A-Za-z0-9_-]|^-", "_", run_id) + ".export.json"


def export_path(repository: RunRepository, run_id: str, given: str | None) -> str:
    """The `given` path, or one in the current folder. An export must not replace the store."""
    path = file_name(run_id) if given is None else given
    # These are links, and the file that would be replaced is the one that output goes to.
    if path in ("", "-", "/dev/stdout", "/dev/stderr") or path.startswith("/dev/fd/"):
        raise invalid(f"--to must name a file, not {path!r}.")
    if store := location_of(repository):
        own = {os.path.realpath(store) + suffix for suffix in ("", "-wal", "-shm")}
        if os.path.realpath(path) in own:
            raise invalid(f"{path} belongs to the store. Export to another file.")
    return path
