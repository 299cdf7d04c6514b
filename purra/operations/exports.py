"""Writes a Run to a file, which `purra.testing.replay` plays."""

import os
import tempfile
from pathlib import Path

import anyio.to_thread

from purra.core.machine import export_format
from purra.core.values.errors import PurraError, invalid
from purra.engine import recordings
from purra.repositories.protocol import RunRepository
from purra.run import Run


async def export(repository: RunRepository, run_id: str, path: str | os.PathLike[str]) -> None:
    """Write a root Run, with its sub-agents' Runs and the history that it was sent.

    The file holds private text, so only its owner may read it. It replaces any other whole, or not
    at all. Raises `write_failed`.
    """
    data = await encode(repository, run_id)
    try:
        await anyio.to_thread.run_sync(_write, data, Path(path))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        message = f"Cannot write {os.fspath(path)}: {cause}. Give another path."
        raise PurraError("write_failed", message) from None


async def encode(repository: RunRepository, run_id: str) -> bytes:
    """The content of a root Run's export."""
    if (root_id := (await Run.open(repository, run_id))._root.id) != run_id:
        raise invalid(f"Run {run_id} is a sub-agent's. Export Run {root_id}, which includes it.")
    recording = await recordings.load(repository, run_id)
    return await anyio.to_thread.run_sync(export_format.encode, recording)


def _write(data: bytes, path: Path) -> None:
    if path.exists() and not path.is_file():  # a rename would take the place of a device
        raise OSError("it is not a regular file")
    target = Path(os.path.realpath(path))
    descriptor, temporary = tempfile.mkstemp(prefix=".export-", dir=target.parent)
    try:
        with open(descriptor, "wb") as file:
            os.chmod(temporary, 0o600)  # a umask may have taken even the owner's rights
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, target)
    except BaseException:
        os.unlink(temporary)
        raise
