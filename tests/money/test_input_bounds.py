"""The bound on a request's input, as `model.started` gives it."""

import pytest

from purra import Context, File, Hooks, Image, Limits, Message, ModelError, Setup, ToolCall, tool
from purra.models import Fallback
from purra.testing import call
from tests.money.support import ended, look, payloads, priced, said, small_agent, up_to
from tests.support import by_turn

PLENTY, LONG = up_to(10**6), "word " * 1000
MARKERS, IMAGE = 32, 36_000


async def input_bounds(run):
    return [it.bound.tokens - it.limit for it in await payloads(run, "model.started")]


async def first_bound(agent, input, **options):
    run, _ = await ended(agent, input, budgets=PLENTY, **options)
    return (await input_bounds(run))[0]


@pytest.mark.parametrize(
    ("content", "tokens"),
    [
        ("abc", 3),
        ("é価🧾", 9),
        (["ab", "c"], 3 + MARKERS),
        ([Image(b"x" * 100_000)], IMAGE),
        ([File(b"x" * 500, "application/pdf")], IMAGE + 8 * 500),
        ([File("é".encode(), "text/x")], 64 + len("text/x") + 2),
        ([File(b"\xff\xff", "text/x")], 64 + len("text/x") + 6),
        ([File("é".encode(), "text/x;charset=cp1252")], 64 + len("text/x;charset=cp1252") + 6),
        ([File(b"ab", 'text/x;charset="UTF-8"')], 64 + len('text/x;charset="UTF-8"') + 2),
    ],
)
async def test_each_part_is_bounded_as_the_docs_say(content, tokens):
    async with small_agent(priced(images=True, files=True)) as agent:
        assert await first_bound(agent, [Message("user", content)]) == MARKERS + tokens


async def test_json_is_bounded_with_a_space_after_each_comma_and_colon():
    asked = ToolCall("c", "f", '{"a":[1,2]}')
    messages = [
        Message("user", "x"),
        Message("assistant", "", tool_calls=[asked], provider_state={"k": [1, 2]}),
        Message("tool", "y", tool_call_id="c"),
        Message("user", "z"),
    ]
    async with small_agent(priced()) as agent:
        size = len('x cf {"a": [1, 2]} {"k": [1, 2]} cy z') - 5
        assert await first_bound(agent, messages) == 5 * MARKERS + size


async def test_the_assumptions_are_limits_and_the_window_caps_images():
    images = [Message("user", [Image(b"x")] * 3)]
    limits = Limits(overhead_tokens=7, image_tokens=5000)
    async with small_agent(priced(images=True), limits=limits) as agent:
        assert await first_bound(agent, images) == 7 + 3 * (MARKERS + 5000)
    async with small_agent(priced(images=True, context_window=8000), limits=Limits()) as agent:
        assert await first_bound(agent, images) == 1024 + 3 * MARKERS + 8000


async def test_a_later_call_is_bounded_by_the_last_count_and_what_is_new():
    model = priced(by_turn(said(call("look"), input=1000), "Done."))
    async with small_agent(model, look, instructions=LONG) as agent:
        run, _ = await ended(agent, LONG, budgets=PLENTY)
        first, second = await input_bounds(run)
    assert first > 10_000
    assert 1000 < second < 1200


async def test_a_count_says_nothing_of_another_model():
    away = ModelError("provider_error", "Away.", retryable=True)
    model = Fallback(priced([said(call("look"), input=1000), away]), priced(model="spare"))
    async with small_agent(model, look) as agent:
        run, _ = await ended(agent, LONG, budgets=PLENTY)
        assert [it > 5000 for it in await input_bounds(run)] == [True, False, True]


async def test_a_count_is_dropped_by_a_compaction():
    model = priced(lambda request: said("Done.", input=1), context_window=2000)
    async with small_agent(model) as agent:
        await ended(agent, "word " * 800, session="chat", budgets=PLENTY)
        run, _ = await ended(agent, "word " * 600, session="chat", budgets=PLENTY)
        assert await payloads(run, "context.compacted")
        sizes = [sum(len(it.text) for it in request.messages) for request in model.requests[1:]]
        assert all(map(int.__lt__, sizes, await input_bounds(run)))


@pytest.fixture
async def chat():
    """An Agent whose session has had two long turns, of which the provider counted 1,000 tokens."""
    async with small_agent(priced(lambda request: said("Done.", input=1000))) as agent:
        for run_id in "first", "second":
            await ended(agent, LONG, run_id=run_id, session="chat", budgets=PLENTY)
        yield agent


async def test_a_sessions_count_carries_over_even_a_run_with_no_ceiling(chat):
    assert await first_bound(chat, "Hi", session="chat") == 1000 + 2 * MARKERS + len("Done.Hi")
    await ended(chat, LONG, session="chat")
    assert 6000 < await first_bound(chat, "Hi", session="chat") < 6200


async def test_no_model_is_sent_the_count(chat):
    async with chat.replace(model=Fallback(spare := priced(), priced())) as other:
        for agent in chat, other:
            await ended(agent, session="chat", budgets=PLENTY)
    sent = [it for request in chat.model.requests + spare.requests for it in request.messages]
    assert {it.provider_state for it in sent} == {None}


async def test_a_deletion_drops_the_count(chat):
    await chat.repository.delete("first")
    assert await first_bound(chat, "Hi", session="chat") > 5000


async def test_a_fork_has_the_count_of_the_turns_that_it_keeps(chat):
    await (fork := await chat.fork("second", input="Hi")).wait()
    assert await input_bounds(fork) == [1000 + 2 * MARKERS + len("Done.Hi")]


@pytest.mark.parametrize(
    "change",
    [
        {"instructions": LONG},
        {"context": Context(providers=[lambda request: LONG])},
        {"hooks": Hooks(setup=lambda ctx: Setup(instructions=LONG))},
        {"hooks": Hooks(setup=lambda ctx: Setup(priced(model="another")))},
    ],
    ids=["instructions", "material", "setup's instructions", "setup's model"],
)
async def test_what_the_count_did_not_cover_is_added(chat, change):
    async with chat.replace(**change) as changed:
        assert await first_bound(changed, "Hi", session="chat") > 6000


async def test_a_compaction_and_the_calls_after_it_need_no_more_than_a_window():
    def reply(request):
        return said("ok", input=sum(len(it.text) for it in request.messages) // 4, generated=1)

    model, largest = priced(reply, context_window=20_000), 0
    async with small_agent(model) as agent:
        for _ in range(20):
            run, snapshot = await ended(agent, "word " * 800, session="s", budgets=PLENTY)
            assert snapshot.status == "completed"
            largest = max(largest, *await input_bounds(run))
    assert sum(it.purpose == "compaction" for it in model.requests) > 1
    assert largest <= 20_000


async def test_what_a_compaction_keeps_is_still_bounded_by_the_last_count():
    @tool(policy="read")
    async def page():
        return "word " * 400

    def reply(request):
        size = sum(len(it.text) for it in request.messages) // 4
        return said(call("page") if len(request.messages) < 80 else "Done.", input=size)

    async with small_agent(priced(reply, context_window=20_000), page) as agent:
        run, snapshot = await ended(agent, budgets=PLENTY)
        assert snapshot.status == "completed" and await payloads(run, "context.compacted")
        assert max(await input_bounds(run)) <= 22_000
