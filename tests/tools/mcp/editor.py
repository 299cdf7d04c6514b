"""An Agent that edits a file through the filesystem server.

`python -m tests.tools.mcp.editor SERVER FOLDER MOMENT` runs it, and kills itself at that moment.
"""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager

from purra import SqliteRepository, Tool
from purra.testing import call
from purra.tools import McpTools
from tests.support import agent_of, by_turn


@asynccontextmanager
async def editor(server, folder, runs):
    """Each time that its edit is made, the ledger gains a line."""
    edits = [{"oldText": "end", "newText": "paid\nend"}]
    model = by_turn(call("edit_file", path=f"{folder}/ledger", edits=edits), "ok")
    async with (
        McpTools.stdio(server, [folder], policies={"edit_file": "confirm"}) as tools,
        agent_of(model, *tools, repository=runs, lease_s=1) as agent,
    ):
        yield agent


async def main(server, folder, moment):
    async with SqliteRepository(f"{folder}/runs.db") as runs, editor(server, folder, runs) as agent:
        run = await agent.submit("go", run_id="edit")
        [pending] = (await run.wait()).pending
        if moment == "waiting":
            os.kill(os.getpid(), signal.SIGKILL)
        # The server has written and answered, and the answer is not yet committed.
        invoke = Tool._invoke

        async def die_after(*arguments):
            await invoke(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)

        if moment == "written":
            Tool._invoke = die_after
        await run.approve(pending.call_id)
        async for event in run.events():
            if event.kind == "tool.completed":
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
