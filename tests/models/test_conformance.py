"""Each shipped gateway passes the shipped suite, and broken gateways fail it."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace

import pytest

from purra import Finish, ModelError, ReasoningDelta, TextDelta, ToolCall, Usage, models
from purra.testing import GatewayConformance, gateway_suite
from tests.models.provider import DONE, delta, event, fragment, usage

ERRORS = {
    400: ("invalid_request_error", "Bad field"),
    401: ("authentication_error", "Wrong key"),
    404: ("not_found_error", "model: demo"),
    429: ("rate_limit_error", "Slow down"),
    500: ("api_error", "Oops"),
}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def chat(scene):
    if scene.reasoning:
        block = {"type": "reasoning.text", "text": scene.reasoning, "signature": scene.signature}
        yield delta(reasoning_details=[block])
    yield from (delta(content=text) for text in scene.text)
    for index, call in enumerate(scene.calls):
        yield fragment(index, call.id, call.name)
        yield from (fragment(index, arguments=piece) for piece in call.arguments)
    stop = "tool_calls" if scene.calls else "stop"
    if reason := {"stop": stop, "length": "length", "refusal": "content_filter"}.get(scene.ending):
        yield delta(reason)
        if used := scene.usage:
            yield usage(
                prompt_tokens=used.input_tokens,
                completion_tokens=used.generation_tokens,
                prompt_tokens_details={"cached_tokens": used.cached_input_tokens},
            )
        yield DONE


def named(kind, **fields):
    return b"event: %b\n" % kind.encode() + event({"type": kind, **fields})


def responses(scene):
    output = []

    def item(begun, done, kind, pieces, **place):
        at = {"output_index": len(output)}
        begun = begun | {"id": f"item{len(output)}"}
        output.append(begun | done)
        yield named("response.output_item.added", item=begun, **at)
        for piece in pieces:
            yield named(f"response.{kind}.delta", item_id=begun["id"], delta=piece, **at, **place)
        if scene.ending != "hang":
            yield named("response.output_item.done", item=output[-1], **at)

    yield named("response.created", response={"status": "in_progress", "output": []})
    if scene.reasoning:
        summary = [{"type": "summary_text", "text": scene.reasoning}]
        done = {"summary": summary, "encrypted_content": scene.signature}
        begun = {"type": "reasoning", "summary": []}
        yield from item(begun, done, "reasoning_summary_text", [scene.reasoning], summary_index=0)
    if scene.text:
        begun = {"type": "message", "role": "assistant", "content": []}
        done = {"content": [{"type": "output_text", "text": "".join(scene.text)}]}
        yield from item(begun, done, "output_text", scene.text, content_index=0)
    for call in scene.calls:
        begun = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        done = {"arguments": call.arguments}
        yield from item(begun, done, "function_call_arguments", call.arguments)
    used = scene.usage and {
        "input_tokens": scene.usage.input_tokens,
        "output_tokens": scene.usage.generation_tokens,
        "input_tokens_details": {"cached_tokens": scene.usage.cached_input_tokens},
    }
    whole = {"status": "completed", "output": output, "usage": used}
    if scene.ending == "stop":
        yield named("response.completed", response=whole)
    elif why := {"length": "max_output_tokens", "refusal": "content_filter"}.get(scene.ending):
        cut = {"status": "incomplete", "incomplete_details": {"reason": why}}
        yield named("response.incomplete", response=whole | cut)


def messages(scene):
    blocks = []
    if scene.reasoning:
        thought = {"type": "thinking_delta", "thinking": scene.reasoning}
        signed = {"type": "signature_delta", "signature": scene.signature}
        blocks.append(({"type": "thinking", "thinking": ""}, [thought, signed]))
    if scene.text:
        pieces = [{"type": "text_delta", "text": text} for text in scene.text]
        blocks.append(({"type": "text", "text": ""}, pieces))
    for call in scene.calls:
        pieces = [{"type": "input_json_delta", "partial_json": piece} for piece in call.arguments]
        blocks.append(({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, pieces))
    used = scene.usage
    read = used and {
        "input_tokens": used.input_tokens - (used.cached_input_tokens or 0),
        "cache_read_input_tokens": used.cached_input_tokens,
        "output_tokens": 1,
    }
    yield named("message_start", message={"role": "assistant", "content": [], "usage": read})
    for index, (block, pieces) in enumerate(blocks):
        yield named("content_block_start", index=index, content_block=block)
        yield from (named("content_block_delta", index=index, delta=piece) for piece in pieces)
        yield named("content_block_stop", index=index)
    stop = "tool_use" if scene.calls else "end_turn"
    if reason := {"stop": stop, "length": "max_tokens", "refusal": "refusal"}.get(scene.ending):
        written = used and {"output_tokens": used.generation_tokens}
        yield named("message_delta", delta={"stop_reason": reason}, usage=written)
        yield named("message_stop")


class Stage:
    def __init__(self, provider, build, wire):
        self._provider, self._build, self._wire = provider, build, wire
        self.released = provider.all_closed

    def gateway(self):
        return self._build("demo", base_url=self._provider.url, api_key="test-key")

    def heard(self):
        return [received.body for received in self._provider.received]

    def play(self, scene):
        if scene.status != 200:
            kind, message = ERRORS[scene.status]
            body = {"type": "error", "error": {"type": kind, "message": message}}
            self._provider.send(json.dumps(body).encode(), status=scene.status)
            return
        last = event(OVERLOADED) if scene.ending == "overloaded" else b""
        then = "hang" if scene.ending == "hang" else "end"
        self._provider.send(*self._wire(scene), last, then=then)


class TestOpenAIChat(GatewayConformance):
    @pytest.fixture
    def stage(self, provider):
        return Stage(provider, models.OpenAIChat, chat)


class TestOpenAIResponses(GatewayConformance):
    @pytest.fixture
    def stage(self, provider):
        return Stage(provider, models.OpenAIResponses, responses)


class TestAnthropic(GatewayConformance):
    @pytest.fixture
    def stage(self, provider):
        return Stage(provider, models.Anthropic, messages)


def editing(kind, edit):
    async def stream(inner, request):
        async with aclosing(inner(request)) as parts:
            async for part in parts:
                for edited in edit(part) if isinstance(part, kind) else [part]:
                    yield edited

    return stream


def finishing(**changes):
    return editing(Finish, lambda finish: [replace(finish, **changes)])


def failing(recover):
    async def stream(inner, request):
        try:
            async for part in inner(request):
                yield part
        except ModelError as error:
            async for part in recover(error, inner, request):
                yield part

    return stream


async def pass_off(error, inner, request):
    yield Finish("stop")


def never_retryable(error, inner, request):
    raise ModelError(error.code, error.message)


def drop_the_limit(inner, request):
    confirm = finishing(applied_max_generation_tokens=request.max_generation_tokens)
    return confirm(inner, replace(request, max_generation_tokens=None))


def forget(inner, request):
    return inner(replace(request, messages=[m for m in request.messages if m.role != "tool"]))


def quote_state(inner, request):
    quoted = [replace(m, content=f"{m.text} {m.provider_state}") for m in request.messages]
    return inner(replace(request, messages=quoted))


async def buffer(inner, request):
    for part in [part async for part in inner(request)]:
        yield part


async def swallow_cancellation(inner, request):
    try:
        async for part in inner(request):
            yield part
    except asyncio.CancelledError:
        yield Finish("stop")


def leak(inner, request):
    inner.__self__.left_open = parts = inner(request)

    async def stream():
        async for part in parts:
            yield part

    return stream()


CALL = ToolCall("a", "weather", "{}")
SIGNED = "reasoning_is_private_and_its_signature_goes_back"
FAULTS = [
    ("text_then_one_finish", editing(Finish, lambda finish: [])),
    ("text_then_one_finish", editing(Finish, lambda finish: [finish, finish])),
    ("text_then_one_finish", editing(Finish, lambda finish: [finish, TextDelta("")])),
    ("the_limit_is_sent_and_confirmed", finishing(applied_max_generation_tokens=None)),
    ("the_limit_is_sent_and_confirmed", drop_the_limit),
    ("calls_are_whole_and_in_order", editing(ToolCall, lambda c: [replace(c, arguments="{}")])),
    ("empty_arguments_are_an_empty_object", editing(ToolCall, lambda call: [])),
    ("the_limit_yields_no_call", editing(Finish, lambda finish: [CALL, finish])),
    ("an_answer_that_was_stopped_says_why", finishing(reason="stop")),
    ("a_stream_that_just_stops_is_truncated", failing(pass_off)),
    ("an_overload_inside_a_stream_is_retryable", failing(never_retryable)),
    ("errors_have_their_class", failing(never_retryable)),
    ("errors_have_their_class", failing(lambda error, inner, request: inner(request))),
    ("usage_includes_cached_input", finishing(usage=Usage(input_tokens=10, generation_tokens=12))),
    ("unknown_usage_stays_none", finishing(usage=Usage(input_tokens=0, generation_tokens=0))),
    (SIGNED, editing(ReasoningDelta, lambda part: [TextDelta(part.text)])),
    (SIGNED, finishing(provider_state=None)),
    (SIGNED, finishing(provider_state={"signature": b"bytes"})),
    ("foreign_state_is_ignored", quote_state),
    ("closing_early_releases_the_response", buffer),
    ("closing_early_releases_the_response", leak),
    ("cancelling_releases_the_response", swallow_cancellation),
    ("a_whole_run", forget),
]


@pytest.mark.parametrize(("name", "fault"), FAULTS, ids=[name for name, _ in FAULTS])
async def test_a_broken_gateway_fails(provider, gateway, monkeypatch, name, fault):
    class Broken:
        capabilities = gateway.capabilities

        def stream(self, request):
            return fault(gateway.stream, request)

    hangs = fault in (buffer, leak)
    if hangs:
        monkeypatch.setattr(gateway_suite, "_PATIENCE_S", 0.3)
    stage = Stage(provider, lambda *_, **__: Broken(), chat)
    with pytest.raises(TimeoutError if hangs else AssertionError):
        await getattr(GatewayConformance(), f"test_{name}")(stage)
