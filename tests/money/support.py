"""Helpers that the tests of money share."""

from contextlib import contextmanager
from decimal import Decimal

import pytest

from purra import (
    Budgets,
    Charge,
    Finish,
    Hooks,
    Limits,
    Price,
    PurraError,
    Retries,
    Setup,
    ToolCall,
    Usage,
    tool,
)
from purra.testing import ScriptedModel
from tests.support import agent_of, journal

# A token of input costs 0.001, and one of output 0.002.
PRICE = Price(1000, 2000)
SMALL = Limits(reserved_tokens=100, overhead_tokens=0)
# What a call to `priced()` uses, and the bound of one that `small_agent` makes for "Hi".
USED, BOUND = Charge(Decimal("0.04"), 30, 1), Charge(Decimal("0.234"), 134, 1)


class Mortal:
    """One process's link to a store. Once that process has died, every call fails."""

    def __init__(self, store):
        self._store, self._leases = store, []
        self.is_dead, self._commits_left, self._is_last_made = False, None, False

    def die_at_commit(self, number, *, made):
        self._commits_left, self._is_last_made = number, made

    async def expire_leases(self):
        while self._leases:
            await self._store.release(self._leases.pop())

    async def append(self, commit):
        self._check_alive()
        if self._commits_left is not None:
            self._commits_left -= 1
            if self._commits_left == 0:
                if self._is_last_made:
                    await self._store.append(commit)
                self.is_dead = True
        self._check_alive()
        return await self._store.append(commit)

    async def create(self, run):
        self._check_alive()
        return self._note(await self._store.create(run))

    async def claim(self, run_id, lease_s):
        self._check_alive()
        return self._note(await self._store.claim(run_id, lease_s))

    def __getattr__(self, name):
        if not callable(found := getattr(self._store, name)):
            return found

        def unless_dead(*arguments, **options):
            self._check_alive()
            return found(*arguments, **options)

        return unless_dead

    def _note(self, lease):
        self._leases += [lease] if lease else []
        return lease

    def _check_alive(self):
        if self.is_dead:
            raise PurraError("closed", "This process has died.")


async def tree_events(run):
    """Each event of the Run and its sub-agents, as the id of its Run, its kind and its payload."""
    found = []
    for event in await journal(run):
        run_id, payload = run.id, event.payload
        if event.kind == "child.event":
            run_id, payload = payload.child_run_id, payload.event
        found.append((run_id, type(payload).__struct_config__.tag, payload))
    return found


async def payloads(run, kind):
    return [payload for _, its_kind, payload in await tree_events(run) if its_kind == kind]


def said(*parts, input=20, generated=10, **counts):
    """A scripted reply with this usage."""
    reason = "tool_calls" if any(isinstance(it, ToolCall) for it in parts) else "stop"
    usage = Usage(input_tokens=input, generation_tokens=generated, **counts)
    return [*parts, Finish(reason, usage=usage)]


def priced(replies=None, price=PRICE, **capabilities):
    """A scripted model. By default it answers at once."""
    return ScriptedModel(replies or (lambda request: said("Done.")), price=price, **capabilities)


def small_agent(model, *tools, quotas=None, **options):
    """Its calls generate at most 100 tokens, and are assumed to have no hidden prompt."""
    if quotas is not None:
        options["hooks"] = Hooks(setup=lambda ctx: Setup(quotas=quotas))
    defaults = {"limits": SMALL, "retries": Retries(backoff_s=0), "response_presentation": "direct"}
    return agent_of(model, *tools, **defaults | options)


def up_to(max_cost):
    return Budgets(None, max_cost=max_cost)


async def ended(agent, input="Hi", **options):
    """A new Run, and its snapshot once it has ended."""
    run = await agent.submit(input, **options)
    return run, await run.wait()


async def bounds(run):
    return [it.bound for it in await payloads(run, "model.started")]


@contextmanager
def raises(code, match=None):
    with pytest.raises(PurraError, match=match) as caught:
        yield
    assert caught.value.code == code


@tool(policy="read")
async def look():
    return "found"
