"""A fake provider that can be away."""

import asyncio

from purra import ModelError
from purra.testing import ScriptedModel
from tests.support import by_turn


def away(retry_after=None, code="provider_error"):
    return ModelError(code, "The provider is away.", retryable=True, retry_after=retry_after)


class Provider(ScriptedModel):
    """It raises `error` for as long as that is set, and otherwise replies by turn."""

    def __init__(self, *replies, error=None, **capabilities):
        self.error, answer = error, by_turn(*replies or ["done"])
        super().__init__(lambda request: self.error or answer(request), **capabilities)


async def until_snapshot(run, condition):
    while not condition(snapshot := await run.snapshot()):
        await asyncio.sleep(0.002)
    return snapshot


async def until_listed(repository, condition):
    while not condition(infos := await repository.list_runs(limit=1000)):
        await asyncio.sleep(0.002)
    return infos
