"""How a host decides what a Run waits for, and the record of what it was told."""

import asyncio
import math
import time
from dataclasses import dataclass

from purra import PurraError
from tests.simulation.hooks import SECRET

_TOO_LATE = ("already_decided", "not_pending", "run_ended", "approval_expired")


@dataclass
class Decision:
    """A host's request about the named call or Run, which may never be acknowledged.

    The `value` of an approval is the argument that it is for. `code` is that of a refusal.
    """

    verb: str
    name: str
    run_id: str
    value: object
    host: object
    asked_at: float
    acknowledged_at: float | None = None
    answered_at: float = math.inf
    code: str | None = None


async def attend(host, item):
    """Decide a pending item, as a person would: after a while, and sometimes after its time."""
    world, scenario = host.world, host.world.scenario
    call = scenario.calls[world.store.call_name(item.run_id, item.call_id)]
    # A slow person shows whether an uncertain write would have settled by itself.
    slow = item.kind == "uncertain" and world.chance(0.25)
    await asyncio.sleep(scenario.lease_s + 4 if slow else scenario.duration_s())
    if item.expires_at and call.timing in ("race", "late"):
        await asyncio.sleep(min(item.expires_at.timestamp() - time.time(), scenario.lease_s) + 3)
    verb = {"uncertain": "reconcile", "input": "answer", "external": "resolve"}.get(item.kind)
    await decide(host, verb or verb_for_approval(call), call.name, item.run_id, item.call_id)


def verb_for_approval(call):
    return "reject" if not call.approve else "amend" if call.amended else "approve"


async def decide(host, verb, name, run_id, *call_id):
    world = host.world
    try:
        await host.until_answered(_decide_once, host, verb, name, run_id, *call_id)
    except PurraError as error:
        if error.code in _TOO_LATE:
            world.log(f"is too late to {verb} {name}: {error.code}")
            world.count("outcome", "decision came too late")
        elif error.code == "invalid_argument" and verb == "amend" and len(world.releases) > 1:
            await decide(host, "approve", name, run_id, *call_id)  # a deploy has changed the tool
        elif error.code == "config_mismatch" and world.scenario.has("on_result"):
            world.count("outcome", "decision needed the hook")  # it stays pending, for another try
        else:
            raise


async def _decide_once(host, verb, name, run_id, *call_id):
    world = host.world
    needs_hook = verb in ("answer", "resolve") and world.scenario.has("on_result")
    run = await host.handle(run_id, 0.85 if needs_hook else 0.4)
    if verb == "reconcile":
        while world.ledger.thread_is_running(name):
            await asyncio.sleep(0.5)
    value, values, options = _what_to_say(host, verb, name)
    verb = "approve" if verb == "amend" else verb
    decision = Decision(verb, name, run_id.partition(".")[0], value, host.process, world.now)
    world.decisions.append(decision)
    world.log(f"asks to {verb} {name} {values or options or ''}")
    try:
        await getattr(run, verb)(*call_id, *values, **options)
        decision.acknowledged_at = world.now
    except PurraError as error:
        decision.code = error.code
        raise
    finally:
        decision.answered_at = world.now


def _what_to_say(host, verb, name):
    """What should be stored, and the values and options that the host's method is given."""
    world = host.world
    call, secret = world.scenario.calls.get(name), SECRET * world.scenario.has("on_result")
    match verb:
        case "approve":
            return call.argument, [], {}
        case "amend":
            asked = world.store.arguments[name]
            return call.amended, [], {"arguments": asked | {next(iter(asked)): call.amended}}
        case "reconcile":
            return (verdict := world.ledger.look_up(name)), [verdict], {}
        case "resolve" if call.refused:
            return "It failed.", [], {"error": "It failed." + secret}
        case "resolve" if call.write:
            return (receipt := world.ledger.look_up(name).result), [receipt + secret], {}
        case "answer" | "resolve":
            return (text := f"answer from {host.process.name}"), [text + secret], {}
    return None, [], {}
