"""A real SIGKILL in the middle of an undo."""

import asyncio
import signal
import sys

import pytest

from purra import Happened, NotHappened, SqliteRepository
from tests import ROOT
from tests.undo.killed_host import build


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "so_far", "outcome"), [("before", "c", NotHappened()), ("after", "cb", Happened(""))]
)
async def test_the_next_host_asks_about_the_undo_that_was_cut_off(tmp_path, when, so_far, outcome):
    command = sys.executable, "-m", "tests.undo.killed_host", tmp_path, when
    host = await asyncio.create_subprocess_exec(*command, cwd=ROOT)
    assert await host.wait() == -signal.SIGKILL
    canceled = tmp_path / "canceled"
    async with SqliteRepository(tmp_path / "runs.db") as store, build(store, tmp_path) as agent:
        undo = await agent.undo("trip")
        [item] = (await undo.wait()).pending
        assert (item.kind, item.arguments) == ("uncertain", {"room": "b"})
        assert canceled.read_text() == so_far
        await undo.reconcile(item.call_id, outcome)
        assert len((await undo.result()).output.undone) == 3
    assert canceled.read_text() == "cba"
