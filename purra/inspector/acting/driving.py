"""Makes the target drive the Runs that the page starts or acts on. It claims no others."""

from contextlib import suppress
from typing import Any

from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError, invalid
from purra.engine import adoption
from purra.inspector.site import Site
from purra.operations.deciding import with_code
from purra.operations.lookup import root_id
from purra.process import clock
from purra.run import Run
from purra.runner import Runner

# The start of the id of each Run that the page has submitted.
OWN_PREFIX = "ui-"

_MOST_RESUMED = 100


def target_of(site: Site) -> Runner[Any]:
    if site.target is None:
        raise invalid("This needs the agent's code. Start ar ui with a TARGET, as in module:agent.")
    return site.target


def can_drive(site: Site, tree: Tree) -> bool:
    if site.target is None:
        return False
    try:
        adoption.check_can_drive(site.target._runtime, tree)
    except PurraError:
        return False
    return True


async def open_run(site: Site, run_id: str) -> Run[Any]:
    """A handle that has the target's hooks and tools, if the Run is the target's."""
    run = await Run.open(site.repository, run_id)
    try:
        return await with_code(site.target, run) if site.target else run
    except PurraError as error:
        if error.code != "config_mismatch":
            raise
        return run


async def drive(target: Runner[Any], run_id: str) -> None:
    """Drive a Run until it ends or waits. If it has an owner, take over should that one die."""
    await target.resume(run_id)
    target._drivers.wake_at(run_id, clock.now())


async def drive_after_command(site: Site, run: Run[Any]) -> None:
    """Drive the Run after a command, if we can. The command stands, whatever happens here."""
    if site.target:
        with suppress(PurraError):  # its page says why nobody drives it
            await drive(site.target, root_id(run))


async def resume_own_runs(target: Runner[Any]) -> None:
    """Resume the page's own Runs that a restart of the server interrupted."""
    for info in await target.repository.list_runs(
        prefix=OWN_PREFIX, status="running", agent=target.name, limit=_MOST_RESUMED
    ):
        with suppress(PurraError):
            await drive(target, info.run_id)
