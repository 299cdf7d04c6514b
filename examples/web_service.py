"""The support desk as a web service. Start any number of replicas on one store.

    export OPENAI_API_KEY=... PURRA_DB=runs.db    # or postgresql://...
    export DESK_TOKEN=$(openssl rand -hex 16)
    uvicorn examples.web_service:app

    curl localhost:8000/api/runs --oauth2-bearer $DESK_TOKEN --json '{"message": "Refund A1001."}'

`docs/web.md` has the other routes.
"""

import asyncio
import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Mount

from examples import support_desk
from purra import Retries, web
from purra.repositories import open_repository

agent = support_desk.agent.replace(
    repository=open_repository(os.environ.get("PURRA_DB") or "runs.db"),
    on_change="adopt",  # after a deploy, go on with the Runs that the old replicas began
    retries=Retries(patience_s=3600),  # sleep through a provider's outage of up to an hour
)


async def authorize(request: Request) -> web.Caller | None:
    """One token, for one member of staff. Put your own sign-in here."""
    token, given = os.environ.get("DESK_TOKEN"), request.headers.get("authorization", "")
    if token and hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
        return web.Caller("desk", labels={"tenant": "shop"}, may_decide=True)
    return None


@asynccontextmanager
async def lifespan(app: object) -> AsyncIterator[None]:
    async with agent.repository, agent, asyncio.TaskGroup() as tasks:
        worker = tasks.create_task(agent.work())  # it takes over a dead replica's Runs
        yield
        worker.cancel()


api = web.app(agent, authorize=authorize)
app = Starlette(routes=[Mount("/api", api)], lifespan=lifespan)
