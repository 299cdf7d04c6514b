"""A host that is killed in the middle of an undo: `python -m tests.undo.killed_host FOLDER WHEN`.

WHEN is "before" or "after" the second of three undos has its effect.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

from purra import SqliteRepository
from tests.undo.hotel import Hotel, ended


def build(repository, folder, when=None):
    def die_if(moment, room):
        if (moment, room) == (when, "b"):
            os.kill(os.getpid(), signal.SIGKILL)

    def cancel(ctx, result, room):
        die_if("before", room)
        with (folder / "canceled").open("a") as file:
            file.write(room)
        die_if("after", room)

    hotel = Hotel()
    return hotel.agent(*hotel.tools(undo=cancel), repository=repository, lease_s=1 if when else 15)


async def main(folder, when):
    async with SqliteRepository(folder / "runs.db") as store, build(store, folder, when) as agent:
        await ended(agent.submit("a clerk:b c", run_id="trip", session="s"))
        await ended(agent.undo("trip"))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2]))
