"""Runs that are left for a later release to resume. Whatever is timed is due within a day."""

from datetime import UTC, datetime, timedelta

from tests.stored.format2 import cast
from tests.support import first

# The writes that all the unfinished Runs have yet to make, if all that has not expired is approved.
OWED = [
    *["after the export", "after the nap", "after the queue", "after the start", "after the crash"],
    *["refunded 700", "released first"],
    *["c", "c"],  # from `scenes`
    *[7, 11],  # from `workflows`
]


async def write(repository):
    async with cast.desk(repository, []) as agent:
        labels = {"tenant": "a", "plan": "gold"}
        await (await agent.submit("refund", run_id="asks", session="busy", labels=labels)).wait()
        await agent.submit("queue", run_id="in line", session="busy", if_busy="queue")
        await (await agent.submit("refund today", run_id="expires")).wait()
        await (await agent.submit("export", run_id="later", labels={"tenant": "b"})).wait()
        await first(await agent.submit("nap", run_id="asleep"), "run.sleeping")
        tomorrow = datetime.now(UTC) + timedelta(seconds=cast.DAY_S)
        await agent.submit("schedule", run_id="scheduled", start_at=tomorrow)
        await (await agent.submit("book three", run_id="half undone")).result()
        await (await agent.undo("half undone")).wait()
