"""The tests that every `ModelGateway` passes. They need pytest and pytest-asyncio."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, cast

import pytest

from purra import Agent, tool
from purra.core.values.budgets import Budgets
from purra.core.values.errors import ModelError
from purra.core.values.messages import Message, ToolCall
from purra.core.values.model import (
    Finish,
    ModelRequest,
    ReasoningDelta,
    ReplyPart,
    TextDelta,
    ToolSpec,
    Usage,
)
from purra.models.gateway import ModelGateway

Ending = Literal["stop", "length", "refusal", "cut", "overloaded", "hang"]

_PATIENCE_S = 10.0
_USAGE = Usage(input_tokens=30, generation_tokens=12)
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
_REQUEST = ModelRequest(
    [Message("system", "Be brief."), Message("user", "How is the weather?")],
    tools=[ToolSpec("weather", "Look up the weather.", _CITY)],
    max_generation_tokens=4321,
)
_OSLO = ToolCall("callOslo1", "weather", '{"city": "Oslo"}')
_LIMA = ToolCall("callLima2", "weather", '{"city": "Lima é \\"}{"}')
_HALF = ToolCall("callHalf3", "weather", '{"city": "Li')


@dataclass(frozen=True, slots=True, kw_only=True)
class Scene:
    """The reply that a `Stage` must send, in your provider's format and in the order of the fields.

    - A `status` other than 200 means to send only that HTTP error.
    - `reasoning` is sent with its `signature`, unless it is empty.
    - Each piece of `text` is one delta.
    - `ending` is a finish reason, or a fault: "cut" ends the body early, "overloaded" sends an
      error in the stream, and "hang" sends nothing more.
    """

    status: int = 200
    reasoning: str = ""
    signature: str = ""
    text: Sequence[str] = ()
    calls: Sequence[ToolCall] = ()
    ending: Ending = "stop"
    usage: Usage | None = _USAGE


class Stage(Protocol):
    """The fake provider that you write for `GatewayConformance` to test your gateway against."""

    def gateway(self) -> ModelGateway:
        """Return a new instance of your gateway, pointed at the fake provider."""

    def play(self, scene: Scene) -> None:
        """Answer every request from now on with `scene`."""

    def heard(self) -> Sequence[object]:
        """Return each request as the provider received it. The suite searches its `str()`."""

    async def released(self) -> None:
        """Return once no response is open."""


@dataclass(slots=True)
class _Reply:
    """A stream's parts. Each assert prints it, since pytest does not rewrite this module."""

    parts: list[ReplyPart] = field(default_factory=list)
    error: ModelError | None = None

    def text(self, kind: type[TextDelta | ReasoningDelta] = TextDelta) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, kind))

    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    def finish(self) -> Finish:
        finishes = [part for part in self.parts if isinstance(part, Finish)]
        assert self.error is None, self
        assert finishes, f"no Finish: {self}"
        assert finishes == self.parts[-1:], f"one Finish must come last: {self}"
        return finishes[0]

    def failure(self) -> tuple[str, bool]:
        assert self.error is not None, f"no ModelError: {self}"
        assert not any(isinstance(part, Finish) for part in self.parts), self
        return self.error.code, self.error.retryable


async def _ask(stage: Stage, scene: Scene, request: ModelRequest = _REQUEST) -> _Reply:
    stage.play(scene)
    reply, before = _Reply(), len(stage.heard())
    try:
        async with asyncio.timeout(_PATIENCE_S):
            async for part in stage.gateway().stream(request):
                assert isinstance(part, ReplyPart), f"not a part of a reply: {part!r}"
                reply.parts.append(part)
    except ModelError as error:
        reply.error = error
    attempts = len(stage.heard()) - before
    assert attempts == 1, f"{attempts} attempts, where retrying is the engine's job: {reply}"
    return reply


def _assert_heard(stage: Stage, *words: str) -> None:
    heard = str(stage.heard()[-1])
    for word in words:
        assert word in heard, f"{word!r} did not reach the provider: {heard}"


async def _hanging_stream(stage: Stage) -> AsyncGenerator[ReplyPart, None]:
    """A stream that has given its first text, while the provider holds back the rest."""
    stage.play(Scene(text=["Sunny"], ending="hang"))
    stream = cast(AsyncGenerator[ReplyPart, None], stage.gateway().stream(_REQUEST))
    while not isinstance(await anext(stream), TextDelta):
        pass
    return stream


@pytest.mark.asyncio
class GatewayConformance:
    """The pytest suite that checks a `ModelGateway` of your own. It needs pytest-asyncio.

    Subclass it as `Test...`, with a `stage` fixture that returns a `Stage`.
    """

    async def test_text_then_one_finish(self, stage: Stage) -> None:
        reply = await _ask(stage, Scene(text=["Sun", "ny", " é🌞\n"]))
        assert (reply.text(), reply.finish().reason) == ("Sunny é🌞\n", "stop"), reply
        _assert_heard(stage, "Be brief.", "How is the weather?")

    async def test_the_limit_is_sent_and_confirmed(self, stage: Stage) -> None:
        reply = await _ask(stage, Scene(text=["Sunny"]))
        assert reply.finish().applied_max_generation_tokens == 4321, reply
        _assert_heard(stage, "4321")

    async def test_calls_are_whole_and_in_order(self, stage: Stage) -> None:
        reply = await _ask(stage, Scene(text=["Looking."], calls=[_OSLO, _LIMA]))
        assert (reply.text(), reply.finish().reason) == ("Looking.", "tool_calls"), reply
        assert len(reply.calls()) == 2, reply
        for got, sent in zip(reply.calls(), (_OSLO, _LIMA), strict=True):
            assert got.name == sent.name, reply
            assert got.id in (sent.id, ""), reply
            assert json.loads(got.arguments) == json.loads(sent.arguments), reply
        _assert_heard(stage, "Look up the weather.", "city")

    async def test_empty_arguments_are_an_empty_object(self, stage: Stage) -> None:
        reply = await _ask(stage, Scene(calls=[replace(_OSLO, arguments="")]))
        assert [call.arguments for call in reply.calls()] == ["{}"], reply

    async def test_the_limit_yields_no_call(self, stage: Stage) -> None:
        reply = await _ask(stage, Scene(calls=[_OSLO, _HALF], ending="length"))
        assert (reply.finish().reason, reply.calls()) == ("length", []), reply

    async def test_an_answer_that_was_stopped_says_why(self, stage: Stage) -> None:
        endings: tuple[Ending, ...] = "length", "refusal"
        for ending in endings:
            reply = await _ask(stage, Scene(text=["It is"], ending=ending))
            assert reply.finish().reason == ending, reply

    async def test_a_stream_that_just_stops_is_truncated(self, stage: Stage) -> None:
        for scene in Scene(), Scene(text=["It is"]), Scene(calls=[_OSLO]):
            reply = await _ask(stage, replace(scene, ending="cut"))
            assert reply.failure() == ("truncated_stream", True), reply

    async def test_an_overload_inside_a_stream_is_retryable(self, stage: Stage) -> None:
        reply = await _ask(stage, Scene(text=["It is"], ending="overloaded"))
        assert reply.failure() == ("provider_error", True), reply

    async def test_errors_have_their_class(self, stage: Stage) -> None:
        for status, expected in {
            400: ("invalid_request", False),
            401: ("authentication_failed", False),
            404: ("model_not_found", False),
            429: ("rate_limited", True),
            500: ("provider_error", True),
        }.items():
            reply = await _ask(stage, Scene(status=status))
            assert reply.failure() == expected, f"{status} is not {expected}: {reply}"

    async def test_usage_includes_cached_input(self, stage: Stage) -> None:
        if not stage.gateway().capabilities.reports_usage:
            pytest.skip("The gateway does not report usage.")
        usage = replace(_USAGE, cached_input_tokens=20)
        reply = await _ask(stage, Scene(text=["Sunny"], usage=usage))
        assert reply.finish().usage == usage, f"not {usage}: {reply}"

    async def test_unknown_usage_stays_none(self, stage: Stage) -> None:
        reply = await _ask(stage, Scene(text=["Sunny"], usage=None))
        assert reply.finish().usage is None, reply

    async def test_reasoning_is_private_and_its_signature_goes_back(self, stage: Stage) -> None:
        scene = Scene(reasoning="Hmm.", signature="c2lnbmVk", text=["Looking."], calls=[_OSLO])
        reply = await _ask(stage, scene)
        assert (reply.text(ReasoningDelta), reply.text()) == ("Hmm.", "Looking."), reply
        state = reply.finish().provider_state
        stored = json.loads(json.dumps(state, allow_nan=False, default=repr))
        assert stored == state, f"provider_state is not JSON data: {state!r}"
        await _ask(stage, Scene(text=["Sunny"]), _after_a_call(stored))
        _assert_heard(stage, "c2lnbmVk", "renamed01", "Oslo", "21 degrees")

    async def test_foreign_state_is_ignored(self, stage: Stage) -> None:
        for state in "foreign", ["foreign"], {"gateway": "foreign", "signature": "foreign"}:
            request = _after_a_call(state)
            note = Message("user", "And tomorrow?", provider_state=state)
            request = replace(request, messages=[*request.messages, note, note])
            (await _ask(stage, Scene(text=["Sunny"]), request)).finish()
            _assert_heard(stage, "21 degrees", "And tomorrow?")
            assert "foreign" not in str(stage.heard()[-1]), stage.heard()[-1]

    async def test_closing_early_releases_the_response(self, stage: Stage) -> None:
        async with asyncio.timeout(_PATIENCE_S):
            stream = await _hanging_stream(stage)
            await stream.aclose()
            await stage.released()

    async def test_cancelling_releases_the_response(self, stage: Stage) -> None:
        async with asyncio.timeout(_PATIENCE_S):
            stream = await _hanging_stream(stage)
            reader = asyncio.ensure_future(anext(stream))
            await asyncio.sleep(0)
            reader.cancel()
            await asyncio.wait([reader])
            assert reader.cancelled(), f"the cancellation did not pass through: {reader}"
            await stream.aclose()
            await stage.released()

    async def test_a_whole_run(self, stage: Stage) -> None:
        asked: list[str] = []

        @tool(policy="read")
        async def weather(city: str) -> str:
            """Look up the weather."""
            asked.append(city)
            stage.play(Scene(text=["It is ", "warm."]))
            return "21 degrees"

        stage.play(Scene(calls=[_OSLO]))
        async with asyncio.timeout(_PATIENCE_S), Agent(stage.gateway(), tools=[weather]) as agent:
            counted = stage.gateway().capabilities.reports_usage
            result = await agent.invoke("And Oslo?", budgets=Budgets(5000 if counted else None))
        assert (result.output, asked) == ("It is warm.", ["Oslo"]), result
        _assert_heard(stage, "21 degrees")


def _after_a_call(state: object) -> ModelRequest:
    call = replace(_OSLO, id="renamed01")  # The engine may replace a call's id.
    turn = Message("assistant", "Looking.", tool_calls=[call], provider_state=state)
    result = Message("tool", "21 degrees", tool_call_id=call.id)
    return replace(_REQUEST, messages=[*_REQUEST.messages, turn, result])
