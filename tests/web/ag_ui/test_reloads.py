"""However a client is cut off, it comes to the same messages as one that never was."""

import asyncio
import random
from collections import defaultdict
from functools import partial

import pytest

from purra import MemoryRepository, ModelError, Retries, tool
from purra.testing import ScriptedModel, call
from purra.tools import ask_user
from tests.support import agent_of
from tests.web.ag_ui.tabs import entry, user

pytestmark = pytest.mark.slow

ANSWERS = {"tool_call": {"approved": True, "editedArgs": {"cents": 3}}, "input_required": "A17"}


@tool(policy="read")
async def look() -> str:
    return "found"


class Pace:
    """Holds the model after a chunk until a client has shown it, so a cut leaves an answer open."""

    def __init__(self):
        self._shown = defaultdict(asyncio.Event)

    def text(self, *chunks):
        return [part for it in chunks for part in (it, partial(self._hold, it))]

    async def _hold(self, chunk):
        await self._shown[chunk].wait()
        self._shown[chunk].clear()

    def see(self, event):
        if event["type"] == "TEXT_MESSAGE_CONTENT":
            self._shown[event["delta"][-1]].set()


def story(chance, pace):
    """The model's replies in one Run, and the lines that they must come to."""
    moves = [
        ([*pace.text(*"ab"), call("look")], ["assistant: ab", "look{}", "= completed"]),
        ([call("pay", cents=7)], ['pay{"cents":3}', "= completed"]),
        ([call("ask_user", question="?")], ['ask_user{"question":"?"}', "= completed"]),
        ([*pace.text(*"cd"), ModelError("overloaded", "Busy.", retryable=True)], []),
    ]
    chosen = [*chance.sample(moves, chance.randint(1, 4)), (pace.text(*"efg"), ["assistant: efg"])]
    return [reply for reply, _ in chosen], [line for _, lines in chosen for line in lines]


async def finish_turn(chat, reload, said, chance, pace):
    """Each request may be cut, until one ends the turn. Gives the tab that made that one."""
    while True:
        resume = [entry(it["id"], ANSWERS[it["reason"]]) for it in chat.interrupts]
        stream = chat.run(*said, resume=resume, cut=chance.choice([None, *range(1, 12)]))
        ending, said = (await stream.finish(pace.see)).ending, ()
        texts = {it.get("content", "") for it in chat.messages if it["role"] == "assistant"}
        assert texts <= {"", "a", "ab", "c", "cd", "e", "ef", "efg"}
        if ending == "success":
            return chat
        assert ending in ("interrupt", None)
        if chance.random() < 0.7:  # or else the same client tries again
            start, end = sorted(chance.randint(0, len(chat.messages)) for _ in "ab")
            kept = [], chat.messages, chat.messages[:end], chat.messages[start:]
            chat = reload(chance.choice(kept))


@pytest.mark.parametrize("seed", range(6))
async def test_a_cut_and_a_reload_at_any_frame_give_the_same_messages(serve, tab, seed):
    chance, paid, store, pace = random.Random(seed), [], MemoryRepository(), Pace()

    @tool(policy="confirm")
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    stories = [story(chance, pace) for _ in range(3)]
    model = ScriptedModel([reply for replies, _ in stories for reply in replies])
    options = {
        "repository": store,
        "response_presentation": "direct",
        "retries": Retries(backoff_s=0),
    }
    replicas = [await serve(agent_of(model, look, pay, ask_user, **options)) for _ in "12"]

    def reload(messages):
        return tab(chance.choice(replicas), messages=messages)

    chat, expected = reload([]), []
    for number, (_, lines) in enumerate(stories):
        chat = await finish_turn(chat, reload, [user(f"Turn {number}", f"m{number}")], chance, pace)
        expected += [f"user: Turn {number}", *lines]
        assert chat.lines == expected
    await (fresh := reload([])).run()
    assert (fresh.messages, paid) == (chat.messages, [3] * expected.count('pay{"cents":3}'))
