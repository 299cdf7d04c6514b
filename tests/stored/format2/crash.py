"""A process that dies in a model call, and so leaves its reservation in a quota open."""

import asyncio
import os
import sys

from purra.repositories import open_repository
from tests.stored.format2 import cast
from tests.support import first


async def main(location):
    async with open_repository(location) as repository:
        agent = cast.metered(repository, [], hangs=True).replace(lease_s=cast.LEASE_S)
        await first(await agent.submit("crash", run_id="crashed"), "output.delta")
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
