"""Material from the host's providers."""

import pytest

from purra import Context, PurraError, tool
from purra.testing import ScriptedModel, call, crash_points
from tests.support import agent_of, by_turn, first, forever, journal


@tool(policy="read")
async def look() -> str:
    """Look around."""
    return "nothing"


def material(request):
    return [it.text.split("\n", 1)[1] for it in request.messages if it.text.startswith("[Back")]


async def test_providers_are_asked_in_turn_and_once_for_a_run():
    asked = []

    def plain(request):
        asked.append(request)
        return f"tenant {request.scope.pop('tenant')}"

    async def awaited(request):
        asked.append(request)
        return request.deps

    model = ScriptedModel([call("look"), "Done."])
    context = Context(providers=[plain, lambda request: None, awaited], max_tokens=100)
    async with agent_of(model, look, context=context, deps="live") as agent:
        run = await agent.submit("Hello", session="s", scope={"tenant": "a"})
        await run.result()
    assert [(it.input, it.run_id, it.session, it.max_tokens) for it in asked] == [
        ("Hello", run.id, "s", left) for left in (100, 98)
    ]
    assert asked[1].scope == {"tenant": "a"}
    assert [material(request) for request in model.requests] == [["tenant a\n\nlive"]] * 3
    assert model.requests[0].messages[-1].text == "Hello"
    assert "tenant a" not in str([event async for event in run.events(follow=False)])


@pytest.mark.parametrize("letter", ["x", "é", "😀", "\ud800"], ids=ascii)
async def test_material_is_cut_to_its_allowance(letter):
    model, late = ScriptedModel(["Done."]), []
    context = Context(providers=[lambda request: letter * 999, late.append], max_tokens=50)
    async with agent_of(model, context=context) as agent:
        await agent.invoke("Hello")
    (text,) = material(model.requests[0])
    assert 190 < len(text.encode()) <= 200
    assert text.endswith("[cut]")
    assert not late


async def test_new_material_leaves_the_prefix_of_a_session_alone():
    model = ScriptedModel(["One.", "Two."])
    async with agent_of(model, context=Context(providers=[lambda it: it.input * 2])) as agent:
        for text in "ab":
            await (await agent.submit(text, session="s")).result()
    before, after = model.requests
    assert after.messages[: len(before.messages)] == before.messages
    assert material(after) == ["aa", "bb"]


async def test_a_resume_sees_the_material_that_was_journalled():
    numbers = iter(range(1000))
    model = ScriptedModel(by_turn(call("look"), "Done."))
    context = Context(providers=[lambda request: f"reading {next(numbers)}"])
    async with agent_of(model, look, context=context) as agent:
        async for crash in crash_points(agent, "Hello"):
            assert crash.snapshot.status == "completed"
            events = await journal(crash.run)
            (text,) = [it.payload.text for it in events if it.kind == "context.gathered"]
            assert {tuple(material(request)) for request in model.requests} == {(text,)}
            model.requests.clear()


@pytest.mark.parametrize(
    ("provider", "cause"), [(lambda it: 1 / 0, "ZeroDivision"), (lambda it: 7, "a string or None")]
)
async def test_a_faulty_provider_fails_the_run_before_any_model_call(provider, cause):
    model = ScriptedModel([])
    async with agent_of(model, context=Context(providers=[provider])) as agent:
        with pytest.raises(PurraError, match=cause) as raised:
            await agent.invoke("Hello")
    assert (raised.value.code, model.requests) == ("context_failed", [])


async def test_a_provider_that_hangs_can_be_canceled():
    async def stuck(request):
        await forever()

    async with agent_of([], context=Context(providers=[stuck])) as agent:
        run = await agent.submit("Hello")
        await first(run, "context.gathering")
        await run.cancel()
        assert (await run.wait()).status == "canceled"


@pytest.mark.parametrize(
    "options", [{"max_tokens": 0}, {"providers": print}, {"providers": ["x"]}, {"compact": "no"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(PurraError, match=f"Context.{next(iter(options))}"):
        Context(**options)
