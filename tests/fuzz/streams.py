"""Damaged replies from a loopback provider, through each gateway."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

from purra import Limits, Message, ModelRequest
from purra.core.values import jsontext
from purra.models import Anthropic, OpenAIChat, OpenAIResponses
from tests.fuzz.mutate import reshape, scramble, shuffle, split
from tests.models.openai_responses import test_responses
from tests.models.provider import Provider, ask, request

LIMITS = [Limits()] * 5 + [Limits(stream_event_bytes=300), Limits(arguments_bytes=9, json_depth=1)]


class RawProvider(Provider):
    """Sends `wire` as it is, so that the chunks' framing can be damaged too."""

    wire = b""

    async def _answer(self, reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\nconnection: close\r\n\r\n")
        writer.write(self.wire)
        return False


def samples(name):
    path = Path(test_responses.__file__).parents[1] / name / "streams.json"
    return [it["sse"].encode() for it in json.loads(path.read_bytes()) if "sse" in it]


def payload(event):
    if b"[" * 100 in event:  # damaged already, and too deep for `reshape` to walk
        return {}
    try:
        return json.loads(event.partition(b"data:")[2])
    except ValueError:
        return {}


def damage(random, bodies):
    events, donor = (random.choice(bodies).split(b"\n\n") for _ in range(2))
    for _ in range(random.randint(1, 3)):
        place, move = random.randrange(len(events)), random.random()
        if move < 0.6:
            data = reshape(random, payload(events[place]), payload(random.choice(donor)))
            events[place] = events[place].partition(b"data:")[0] + b"data: " + data
        elif move < 0.85:
            events = shuffle(random, events, donor) or donor
        else:
            events[place] = scramble(random, events[place])
    chunks = [*split(random, b"\n\n".join(events)), b""]
    wire = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
    return scramble(random, wire) if random.random() < 0.1 else wire


@asynccontextmanager
async def target():
    responses = [b"".join(case[0]) for case in test_responses.STREAMS.values()]
    async with (
        RawProvider() as provider,
        OpenAIChat("demo", base_url=provider.url, api_key="") as chat,
        OpenAIResponses("demo", base_url=provider.url, api_key="") as newer,
        Anthropic("demo", base_url=provider.url, api_key="") as claude,
    ):
        seeds = [(chat, samples("openai_chat")), (newer, responses), (claude, samples("anthropic"))]

        async def attempt(random):
            gateway, bodies = random.choice(seeds)
            provider.wire = damage(random, bodies)
            limits, most = random.choice(LIMITS), random.choice([5, 4096])
            reply = await ask(gateway, request(limits=limits, max_generation_tokens=most))
            (reply.text + reply.reasoning).encode()
            # What was read must be fit to store, and to send back in the next turn.
            state = jsontext.decode(jsontext.encode(reply.finish.provider_state))
            if state is not None:
                said = Message(
                    "assistant", reply.text, tool_calls=reply.calls, provider_state=state
                )
                await ask(gateway, ModelRequest([Message("user", "Hi"), said]))

        yield attempt
