"""Trying a model call again."""

import asyncio

import pytest

from purra import Agent, Budgets, ModelCapabilities, ModelError, Retries, RunFailed, TextDelta, tool
from purra.testing import ScriptedModel, call


def busy(retry_after=None):
    return ModelError("rate_limited", "Slow down.", retryable=True, retry_after=retry_after)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The lengths of the pauses, none of which is waited out."""
    asked, sleep = [], asyncio.sleep

    async def skip(seconds):
        if seconds:
            asked.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", skip)
    return asked


async def failure(model, budgets=None, **options):
    with pytest.raises(RunFailed) as caught:
        await Agent(model, **options).invoke("go", budgets=budgets)
    return caught.value


async def test_pauses_double_with_jitter_up_to_a_ceiling(pauses):
    retries = Retries(max_retries=5, backoff_s=1, max_wait_s=4)
    result = await Agent(ScriptedModel([busy()] * 5 + ["hi"]), retries=retries).invoke("go")
    assert (result.output, result.usage.model_calls) == ("hi", 6)
    assert result.usage.estimated_generation_tokens == 0
    for pause, ceiling in zip(pauses, [1, 2, 4, 4, 4], strict=True):
        assert ceiling / 2 <= pause <= ceiling
    assert len(set(pauses)) == 5


async def test_retry_after_is_honoured(pauses):
    await Agent(ScriptedModel([busy(30), "hi"])).invoke("go")
    assert pauses == [30]


@pytest.mark.parametrize("retry_after", [-1, float("nan"), "soon"])
async def test_a_senseless_retry_after_is_ignored(retry_after, pauses):
    assert (await Agent(ScriptedModel([busy(retry_after), "hi"])).invoke("go")).output == "hi"
    assert 0 < pauses[0] <= Retries().backoff_s


@pytest.mark.parametrize(
    ("error", "retries", "code", "calls"),
    [
        (busy(), 2, "rate_limited", 3),
        (busy(), 0, "rate_limited", 1),
        (busy(3600), 2, "rate_limited", 1),
        (ModelError("unauthorized", "Bad key."), 2, "unauthorized", 1),
        (KeyError("bug"), 2, "gateway_error", 1),
    ],
)
async def test_the_run_fails_with_the_code_of_the_cause(error, retries, code, calls):
    model = ScriptedModel(lambda _: error)
    assert (await failure(model, retries=retries)).code == code
    assert len(model.requests) == calls


async def test_retries_draw_on_the_budget():
    model = ScriptedModel(lambda _: busy())
    assert (await failure(model, Budgets(None, max_model_calls=2))).code == "budget_exceeded"
    assert len(model.requests) == 2


async def test_a_stream_that_just_stops_is_no_answer():
    class Stops:
        capabilities = ModelCapabilities("stops")
        calls = 0

        async def stream(self, request):
            self.calls += 1
            yield TextDelta("half")

    model = Stops()
    assert ((await failure(model, retries=1)).code, model.calls) == ("truncated_stream", 2)


async def test_only_text_that_was_shown_is_retracted():
    model = ScriptedModel([busy(), ["wro", busy()], "right"])
    events = [event async for event in Agent(model).stream("go")]
    _, wrong, retracted, right, final, _ = events
    assert (wrong.payload.text, retracted.kind) == ("wro", "output.retracted")
    assert wrong.payload.attempt == retracted.payload.attempt != right.payload.attempt
    assert final.payload.output == "right"
    assert model.requests[0].messages == model.requests[2].messages


async def test_a_failed_attempt_runs_no_tool_and_a_good_one_resets_the_count():
    ledger = []
    pay = tool(policy="write", name="pay")(lambda n: ledger.append(n))
    model = ScriptedModel([[call("pay", n=1), busy()], call("pay", n=2), busy(), "done"])
    assert (await Agent(model, tools=[pay], retries=1).invoke("go")).output == "done"
    assert ledger == [2]
