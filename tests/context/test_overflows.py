"""Results that are larger than the window, and summaries that need more room."""

import random

import pytest

from purra import Budgets, Context, File, Image, ModelError, ReasoningDelta, RunFailed, tool
from purra.core.values.tokens import of_messages
from purra.testing import ScriptedModel, call, crash_points
from tests.support import agent_of, check_history, journal, last_work_request

MARK = "does not fit the context window]"


@tool(policy="read")
async def page(size: int, word: str = "word") -> str:
    return f"{size}:" + word * size


def reads(*sizes, word="word"):
    return [call("page", size=size, word=word) for size in sizes]


def results(request):
    return [it.text for it in request.messages if it.role == "tool"]


async def test_the_model_is_shown_what_fits_and_the_journal_keeps_it_all():
    agent = agent_of(ScriptedModel([reads(50_000, 5, 9000), "Done."], context_window=8000), page)
    run = await agent.submit("go")
    whole = [f"{size}:" + "word" * size for size in (50_000, 5, 9000)]
    assert [it.text for it in (await run.result()).messages[2:5]] == whole
    assert [it.payload.content for it in await journal(run) if it.kind == "tool.result"] == whole
    large, small, medium = results(last_work_request(agent))
    assert (large[:10], large[-len(MARK) :], small) == ("50000:word", MARK, whole[1])
    assert len(large) == len(medium) > 7000
    assert [it.purpose for it in agent.model.requests] == ["work", "work", "presentation"]


async def test_a_result_that_fits_is_not_cut():
    agent = agent_of(ScriptedModel([reads(7000), "Done."], context_window=8000), page)
    await agent.invoke("go")
    assert results(last_work_request(agent)) == ["7000:" + "word" * 7000]


async def test_a_result_that_fits_but_leaves_no_room_for_the_reply_is_cut():
    def reply(request):
        return ["word"] * 400 if results(request) else reads(7600)

    agent = agent_of(ScriptedModel(reply, context_window=8000), page)
    assert (await agent.invoke("go")).output == "word" * 400
    assert results(last_work_request(agent))[0].endswith(MARK)


@pytest.mark.parametrize("media_type", ["text/csv", "application/json; charset=utf-8"])
async def test_a_text_file_is_measured_and_cut_as_text(media_type):
    @tool(policy="read")
    async def export():
        return File(b"[1]," * 50_000, media_type)

    model = ScriptedModel([call("export"), "Done."], context_window=8000, files=True)
    await (agent := agent_of(model, export)).invoke("go")
    [shown] = results(last_work_request(agent))
    assert (shown[:4000], shown[-len(MARK) :]) == ("[1]," * 1000, MARK)


@pytest.mark.parametrize(("encoding", "declared"), [("gbk", "; charset=gbk"), ("utf-16", "")])
async def test_a_text_file_is_cut_in_its_own_encoding(encoding, declared):
    @tool(policy="read")
    async def export():
        return File(("订单,金额\n" * 20_000).encode(encoding), f"text/csv{declared}")

    model = ScriptedModel([call("export"), "Done."], context_window=8000, files=True)
    await (agent := agent_of(model, export)).invoke("go")
    [shown] = results(last_work_request(agent))
    assert (shown[:60], shown[-len(MARK) :]) == ("订单,金额\n" * 10, MARK)


async def test_with_compaction_off_the_run_fails_and_its_session_goes_on():
    model = ScriptedModel([reads(5000), "Done."], context_window=2000)
    agent = agent_of(model, page, context=Context(compact=False))
    with pytest.raises(RunFailed, match=r"about 5\d\d\d tokens.*holds 2000"):
        await (await agent.submit("go", session="s")).result()
    assert (await (await agent.submit("go", session="s")).result()).output == "Done."


async def test_images_that_do_not_fit_are_left_out():
    @tool(policy="read")
    async def album():
        return ["Photos:", *[Image(b"png")] * 20]

    model = ScriptedModel([call("album"), "Done."], context_window=8000, images=True)
    await (agent := agent_of(model, album)).invoke("go")
    first, *images, last = last_work_request(agent).messages[-1].content
    assert (first, images, last[-len(MARK) :]) == ("Photos:", [Image(b"png")] * 3, MARK)


@pytest.mark.parametrize("seed", range(25))
async def test_any_results_fit_in_any_window(seed):
    draw = random.Random(seed)
    window, word = draw.choice([2000, 8000]), draw.choice(["word", "退款", "😀"])
    sizes = [5, window // 5, window // 2, window * 3 // 4, window * 4]
    script = []
    for _ in range(4):
        script += [reads(*draw.choices(sizes, k=draw.randint(1, 5)), word=word) for _ in range(2)]
        script.append("Done.")
    instructions = "rule" * draw.choice([1, window // 2])
    agent = agent_of(ScriptedModel(script, context_window=window), page, instructions=instructions)
    for _ in range(4):
        assert (await (await agent.submit("go", session="s")).result()).output == "Done."
    for request in agent.model.requests:
        assert of_messages(request.messages) < window
        check_history(request.messages)


@pytest.mark.parametrize("window", [None, 10_000])
async def test_a_result_is_cut_when_the_provider_counts_more_than_we_do(window):
    def reply(request):
        if of_messages(request.messages) > 4000:
            raise ModelError("context_exceeded", "Too long.")
        return "Done." if results(request) else reads(7000)

    agent = agent_of(ScriptedModel(reply, context_window=window), page)
    assert (await agent.invoke("go")).output == "Done."
    assert results(last_work_request(agent))[0].endswith(MARK)


async def test_a_crash_at_any_commit_cuts_the_same():
    agent = agent_of(ScriptedModel([reads(9000), "Done."], context_window=2000), page)
    seen = set()
    async for crash in crash_points(agent, "go"):
        assert crash.snapshot.final_output == "Done."
        seen.update(results(last_work_request(agent)))
    assert len(seen) == 1


async def test_the_providers_explanation_is_kept_when_nothing_can_be_freed():
    refusal = ModelError("context_exceeded", "The limit of 9000 is past this server's 4096.")
    with pytest.raises(RunFailed, match=r"past this server's 4096\..*freed no room") as raised:
        await agent_of([refusal]).invoke("go")
    assert raised.value.code == "context_exceeded"


def thinker(thinking_tokens):
    def reply(request):
        thinking = [ReasoningDelta("hm")] * thinking_tokens
        return [*thinking, "Notes."] if request.purpose == "compaction" else "Noted."

    return reply


@pytest.mark.parametrize(("window", "thinking_tokens"), [(2000, 900), (20_000, 3000)])
async def test_a_summary_that_is_all_thinking_is_tried_again_with_more_room(
    window, thinking_tokens
):
    model = ScriptedModel(thinker(thinking_tokens), context_window=window)
    agent = agent_of(model)
    for _ in range(8):
        run = await agent.submit("word" * (window // 6), session="s")
        assert (await run.result()).output == "Noted."
    assert "Notes." in model.requests[-1].messages[0].text
    for request in model.requests:
        assert of_messages(request.messages) + request.max_generation_tokens <= window


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({"budgets": Budgets(4000)}, [333, 500]),
        ({"budgets": Budgets(1500)}, [333]),
        ({"max_generation_tokens": 300}, [300]),
    ],
)
async def test_the_second_try_keeps_the_limits_of_the_run(options, limits):
    model = ScriptedModel(thinker(5000), context_window=2000)
    agent = agent_of(model)
    for _ in range(5):
        await (await agent.submit("word" * 320, session="s", **options)).result()
    summaries = [it for it in model.requests if it.purpose == "compaction"]
    assert [it.max_generation_tokens for it in summaries] == limits
