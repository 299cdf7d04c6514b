"""Refuses a request while the store is unreachable.

PostgreSQL's repository waits through an outage. A page would then hang, each of its updates would
add another request to those that wait, and a decision would land whenever the store came back.
"""

import asyncio

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from purra.core.values.errors import PurraError
from purra.inspector.site import site_of

# Shorter than the time after which `static/live.js` reports that the server itself is down.
PATIENCE_S = 10.0


class StoreCheck:
    """ASGI middleware. Only its own small query has a time limit, so a long Run may take longer."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.timeout(PATIENCE_S):
                await site_of(Request(scope)).repository.list_runs(limit=1)
        except TimeoutError:
            message = "The store gave no answer, and nothing was changed. Check the database."
            raise PurraError("storage_failed", message) from None
        except PurraError as error:
            if error.code == "storage_failed":  # any other may be about that one Run alone
                raise
        await self._app(scope, receive, send)
