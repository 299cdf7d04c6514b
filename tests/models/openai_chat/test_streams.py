"""What servers really send, and what the gateway makes of it."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from purra.core.values.limits import Limits
from purra.core.values.messages import ToolCall
from purra.core.values.model import TextDelta, ToolSpec, Usage
from tests.models.provider import DONE, STOP, ask, delta, event, failure, fragment, request, usage

SAMPLES = json.loads((Path(__file__).parent / "streams.json").read_text())
A, B = delta(content="a"), delta(content="é\u2028")


def cut(whole, rng, pieces):
    marks = sorted(rng.randrange(len(whole) + 1) for _ in range(pieces))
    return [whole[start:end] for start, end in pairwise([0, *marks, len(whole)])]


def splits(wire):
    yield [wire]
    yield [wire[at : at + 1] for at in range(len(wire))]
    yield [piece + b"\n\n" for piece in wire.split(b"\n\n")[:-1]] + wire.split(b"\n\n")[-1:]
    for seed in range(5):
        yield cut(wire, random.Random(seed), 12)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["name"])
async def test_samples_however_they_are_split(provider, gateway, sample, newline):
    for pieces in splits(sample["sse"].encode().replace(b"\n", newline)):
        provider.send(*pieces)
        if sample.get("expect_error") == "output_limit":
            outcome = await ask(gateway)
            assert (outcome.finish.reason, outcome.calls) == ("length", [])
        elif "expect_error" in sample:
            error = await failure(gateway)
            assert (error.code, error.retryable) == (sample["expect_error"], True)
        else:
            outcome, expect = await ask(gateway), sample["expect"]
            calls = [{"name": c.name, "arguments": json.loads(c.arguments)} for c in outcome.calls]
            assert (outcome.text, calls) == (expect["text"], expect["tool_calls"])
            assert outcome.finish.usage == (expect["usage"] and Usage(**expect["usage"]))
            assert outcome.finish.reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    "wire",
    [
        b"\xef\xbb\xbf" + A + B + STOP,
        A + B + DONE,
        A + B + delta("stop"),
        A + B + delta("stop").rstrip(),
        A + B + DONE.rstrip(),
        A + B + delta("stop") + b'data: {"usage": {"prom',
        (A + B + STOP).replace(b"\n\n", b"\n"),
        (A + B + STOP).replace(b"data: ", b"data:"),
        (A + B + STOP).replace(b"data: ", b"event: chunk\ndata: ").replace(b"\n\n", b"\n"),
        (A + B + delta("stop")).replace(b"data: ", b""),
        A + B.replace(b"\\u00e9\\u2028", "é\u2028".encode()) + STOP,
        A.replace(b'"delta"', b'\ndata: "delta"') + B + STOP,
        A + b"x-trace: 7\n\nping\n\nevent: ping\ndata: 1 2\n\ndata:\n\ndata: {}\n\n" + B + STOP,
        A + event({"choices": None, "error": None}) + B + STOP + delta(content="late"),
        A + delta("", content="é\u2028") + STOP,
        A + delta("stop", content=[{"type": "text", "text": "é\u2028"}]),
        json.dumps(
            {"choices": [{"message": {"content": "aé\u2028"}, "finish_reason": "stop"}]}, indent=2
        ).encode(),
    ],
    ids=lambda wire: "",
)
async def test_nearly_standard_framing(provider, gateway, wire):
    for pieces in splits(wire):
        provider.send(*pieces, headers={"content-type": "application/json"})
        outcome = await ask(gateway)
        assert (outcome.text, outcome.finish.reason) == ("aé\u2028", "stop")


@pytest.mark.parametrize(
    "wire",
    [
        A + event({"error": "on fire"}) + DONE,
        A + event({"object": "error", "message": "on fire"}),
        A + event([{"error": {"message": "on fire"}}]),
        A + event({"choices": [{"error": {"message": "on fire"}, "finish_reason": "error"}]}),
        A + delta("stop") + event({"error": {"message": "on fire"}}),
        A + b"data: on fire\n\n" + STOP,
        A + b"event: error\ndata: on fire\n\n" + STOP,
        A + b"event: error\ndata: on fire",
        A + b'error: {"message": "on fire"}\n\n' + DONE,
        A + b'{"error": {"message": "on fire"}}\n' + DONE,
        A + b'{\n  "error": {\n\n    "message": "on fire"\n  }\n}',
        A + b"Internal Server Error: on fire",
        b'{"detail": "on fire"}',
        b"<html>\n\n<body>on fire</body></html>",
        b"on fire",
    ],
    ids=lambda wire: "",
)
async def test_an_error_however_it_is_framed(provider, gateway, wire):
    for pieces in splits(wire):
        provider.send(*pieces)
        error = await failure(gateway)
        assert (error.code, error.retryable) == ("provider_error", True)
        assert "on fire" in error.message


@pytest.mark.parametrize("then", ["end", "drop"])
async def test_a_stream_cut_at_any_byte_is_truncated(provider, gateway, then):
    wire = A + delta("stop").rstrip()
    for size in range(len(wire)):
        provider.send(wire[:size], then=then)
        assert (await failure(gateway)).code == "truncated_stream", wire[:size]


X, Y = '{"x":1}', '{"y":2}'


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        ([(0, "", "f", X), (0, "", "f", X)], [("", "f", X), ("", "f", X)]),
        ([(0, "", "f", X), (0, "", "f", ""), (0, "", "", Y)], [("", "f", X), ("", "f", Y)]),
        ([(0, "", "f", ""), (0, "", "tool", X)], [("", "f", "{}"), ("", "tool", X)]),
        ([(0, "a", "f", X), (1, "a", "f", X)], [("a", "f", X), ("a", "f", X)]),
        ([(0, "a", "f", X), (0, "a", "f", Y)], [("a", "f", X), ("a", "f", Y)]),
        ([(0, "a", "f", X), (0, "a", "f", X)], [("a", "f", X)]),
        ([(0, "a", "f", X), (0, "a", "f", "")], [("a", "f", X)]),
        ([(0, "a", "f", "{}"), (0, "", "", X)], [("a", "f", X)]),
        ([(0, "a", "to", ""), (0, "", "ol", X)], [("a", "tool", X)]),
        ([(0, "a", "", '{"x"'), (0, "", "f", ":1}")], [("a", "f", X)]),
        ([(0, "a", "f", '{"x"'), (0, "b", "", ":1}")], [("a", "f", X)]),
        ([(0, "a", "f", '{"x"'), (1, "", "", ":1}")], [("a", "f", X)]),
        (
            [(0, "a", "f", '{"x"'), (0, "b", "f", Y), (0, "a", "", ":1}")],
            [("a", "f", X), ("b", "f", Y)],
        ),
        ([(0, "a", "f", {"x": 1})], [("a", "f", X)]),
        ([(0, "a", "f", " \n")], [("a", "f", "{}")]),
        ([(0, "a", "f", '{"x": oops')], [("a", "f", '{"x": oops')]),
        ([(0, "", "", "")], []),
    ],
)
async def test_where_a_call_begins(provider, gateway, fragments, expected):
    provider.send(*(fragment(*parts) for parts in fragments), STOP)
    outcome = await ask(gateway, request(tools=[ToolSpec("tool", "", {})]))
    assert outcome.calls == [ToolCall(*call) for call in expected]


def utf16_units(text):
    raw = text.encode("utf-16-le")
    return "".join(chr(int.from_bytes(raw[at : at + 2], "little")) for at in range(0, len(raw), 2))


async def test_random_replies_in_random_dialects(provider, gateway):
    for seed in range(300):
        rng = random.Random(seed)
        words = ["".join(rng.choices('ab {}"\\\né🌞', k=rng.randrange(12))) for _ in range(5)]
        numbering = rng.choice([lambda n: n, lambda n: 0, lambda n: None, lambda n: n + 3])
        has_ids, repeats = rng.random() < 0.5, rng.random() < 0.5
        calls = [
            ToolCall(
                f"c{n}" if has_ids else "",
                rng.choice("fg"),
                json.dumps({"k": word, "o": {}}, ensure_ascii=False),
            )
            for n, word in enumerate(words[2 : rng.randint(2, 5)])
        ]
        wire = b"".join(delta(reasoning=piece) for piece in cut(utf16_units(words[0]), rng, 3))
        wire += b"".join(delta(content=piece) for piece in cut(utf16_units(words[1]), rng, 3))
        for n, call in enumerate(calls):
            for at, piece in enumerate(cut(utf16_units(call.arguments), rng, rng.randrange(9))):
                head = (call.id, call.name) if repeats or at == 0 else (None, None)
                wire += fragment(numbering(n), *head, piece)
        provider.send(*cut(wire + STOP, rng, 10))
        outcome = await ask(gateway)
        assert (outcome.reasoning, outcome.text, outcome.calls) == (*words[:2], calls), seed


async def test_one_delta_for_each_chunk_and_no_lone_surrogate(provider, gateway):
    provider.send(A + delta(content="") + delta(content="\udf1eb") + delta(content="\ud83c") + STOP)
    assert (await ask(gateway)).parts[:-1] == [TextDelta(t) for t in ("a", "\ufffdb", "\ufffd")]


SPENT = usage(prompt_tokens=1, completion_tokens=9)


@pytest.mark.parametrize(
    ("wire", "reason"),
    [
        (fragment(0, "a", "f", X) + delta("length") + STOP, "length"),
        (A + delta("MAX_TOKENS"), "length"),
        (fragment(0, "a", "f", '{"x":') + delta("tool_calls") + SPENT, "length"),
        (fragment(0, "a", "f", "") + delta("tool_calls") + SPENT, "length"),
        (A + SPENT + DONE, "length"),
        (fragment(0, "a", "f", X) + delta("content_filter"), "refusal"),
        (delta(refusal="No.") + STOP, "refusal"),
        (A + delta("tool_calls"), "stop"),
        (A + delta("eos") + SPENT, "stop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_endings_that_yield_no_calls(provider, gateway, wire, reason):
    provider.send(wire)
    outcome = await ask(gateway, request(max_generation_tokens=9))
    assert (outcome.finish.reason, outcome.calls) == (reason, [])


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, (5, None, None)),
        ({"completion_tokens_details": {"reasoning_tokens": 3}}, (5, 3, None)),
        ({"prompt_tokens_details": {"cached_tokens": 0}}, (5, None, 0)),
        ({"prompt_cache_hit_tokens": 4, "prompt_tokens_details": None}, (5, None, 4)),
        (
            {"total_tokens": 45, "completion_tokens_details": {"reasoning_tokens": 30}},
            (35, 30, None),
        ),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"completion_tokens": None}, None),
        ({"completion_tokens": -1}, None),
    ],
)
async def test_usage(provider, gateway, more, expected):
    provider.send(usage(**{"prompt_tokens": 10, "completion_tokens": 5, **more}), STOP)
    got = (await ask(gateway)).finish.usage
    assert expected == (
        got and (got.generation_tokens, got.reasoning_tokens, got.cached_input_tokens)
    )


@pytest.mark.parametrize(
    ("steps", "limit"),
    [
        ([b"data: " + b"x" * 600] * 2, "stream_event_bytes"),
        ([b"data: xxxx\n"] * 200, "stream_event_bytes"),
        ([b"junk\n\n"] * 300, "stream_event_bytes"),
        ([b":" + b"x" * 1001], "stream_event_bytes"),
        ([delta(content="x" * 1000)], "stream_event_bytes"),
        ([fragment(0, "a", "f", "é" * 30)] * 2, "arguments_bytes"),
        ([b'data: {"x":' + b"[" * 30 + b"]" * 30 + b"}\n\n"], "json_depth"),
        ([fragment(0, "a", "f", "[" * 6 + "]" * 6), STOP], "json_depth"),
    ],
)
async def test_a_limit_is_refused_without_waiting_for_the_end(provider, gateway, steps, limit):
    provider.send(*steps, then="hang")
    limits = Limits(stream_event_bytes=1000, arguments_bytes=100, json_depth=5)
    error = await failure(gateway, request(limits=limits))
    assert (error.code, error.retryable) == ("limit_exceeded", False)
    assert limit in error.message
    await provider.all_closed()


async def test_nesting_beyond_the_interpreter(provider, gateway):
    provider.send(b'data: {"x":' + b"[" * 200_000 + b"]" * 200_000 + b"}\n\n")
    assert (await failure(gateway)).code == "limit_exceeded"


async def test_the_limit_is_on_one_event_and_not_on_the_stream(provider, gateway):
    provider.send(b": wait\n" * 500 + A * 500 + STOP)
    outcome = await ask(gateway, request(limits=Limits(stream_event_bytes=200, json_depth=1)))
    assert outcome.text == "a" * 500


async def test_a_large_event_in_small_pieces(provider, gateway):
    text = "x" * 8_000_000
    wire = delta(content=text)
    provider.send(*(wire[at : at + 1000] for at in range(0, len(wire), 1000)), STOP)
    assert (await ask(gateway)).text == text
