"""What the gateways tell the engine about a call's bill: its counts, or that it may have one."""

import json

import pytest

from purra import Limits, ToolSpec, Usage
from purra.models import from_name
from tests.models.anthropic import test_streams as claude
from tests.models.fake_api import APIS
from tests.models.openai_responses import test_responses as responses
from tests.models.provider import STOP, ask, delta, event, failure, fragment, request, usage

OPENING = {
    "openai": delta(role="assistant", content=""),
    "openai-responses": responses.told("created", response={"status": "in_progress"}),
    "anthropic": claude.START,
}
# Output that a gateway does not pass on until the reply is complete.
HALF_A_CALL = {
    "openai": fragment(0, "a", "look", '{"city": '),
    "openai-responses": responses.added(responses.call("a", '{"city": ')),
    "anthropic": claude.call(0, "a", '{"city": '),
}
TOO_HIGH = "max_tokens is too large: 9000. This model supports at most 4096 completion tokens."


def error(kind, message="No."):
    return event({"type": "error", "error": {"type": kind, "message": message}})


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
async def gateway(provider, api):
    async with from_name(f"{api}:demo", base_url=provider.url) as gateway:
        yield gateway


async def may_be_billed(gateway, **options):
    return (await failure(gateway, request(**options)))._may_be_billed


async def test_each_api_reports_cache_writes_as_part_of_the_input(provider, gateway, api):
    cache = {"cached_tokens": 20, "cache_write_tokens": 70}
    apart = {"cache_read_input_tokens": 20, "cache_creation_input_tokens": 70}
    counts = {"input_tokens": 100, "output_tokens": 9, "input_tokens_details": cache}
    replies = {
        "openai": usage(prompt_tokens=100, completion_tokens=9, prompt_tokens_details=cache) + STOP,
        "openai-responses": responses.end(usage=counts),
        "anthropic": claude.named("message_start", message={"usage": {"input_tokens": 10, **apart}})
        + claude.stop(usage={"output_tokens": 9, "cache_creation_input_tokens": 0}),
    }
    provider.send(replies[api])
    assert (await ask(gateway)).finish.usage == Usage(
        input_tokens=100, generation_tokens=9, cached_input_tokens=20, cache_write_tokens=70
    )


def details(**counts):
    return {"prompt_tokens_details": counts}


@pytest.mark.parametrize("api", ["openai"])
@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, (100, 9, None, None)),
        (details(cached_tokens=0, cache_write_tokens=0), (100, 9, 0, 0)),
        (details(cache_write_tokens=-1), (100, 9, None, None)),
        (details(cache_creation_input_tokens=70), (100, 9, None, 70)),
        (
            details(cache_creation_tokens=70) | {"cache_creation_input_tokens": 70},
            (100, 9, None, 70),
        ),
        (details(cached_tokens=0) | {"cache_read_input_tokens": 20}, (100, 9, 20, None)),
        ({"prompt_cache_hit_tokens": 20, "prompt_cache_miss_tokens": 80}, (100, 9, 20, None)),
        # The prompt leaves out the cache.
        ({"cache_creation_input_tokens": 500, "total_tokens": 109}, (600, 9, None, 500)),
        ({"cache_creation_input_tokens": 500, "total_tokens": 609}, (600, 9, None, 500)),
        ({"cache_creation_input_tokens": 50, "total_tokens": 159}, (150, 9, None, 50)),
        # The total has reasoning, which happens to be as long as the cached input.
        (
            details(cached_tokens=50)
            | {"total_tokens": 159, "completion_tokens_details": {"reasoning_tokens": 50}},
            (100, 59, 50, None),
        ),
    ],
)
async def test_the_counts_of_compatible_servers(provider, gateway, more, expected):
    provider.send(usage(prompt_tokens=100, completion_tokens=9, **more), STOP)
    it = (await ask(gateway)).finish.usage
    counts = it.input_tokens, it.generation_tokens, it.cached_input_tokens, it.cache_write_tokens
    assert counts == expected


async def test_only_a_status_that_says_the_call_was_cut_off_may_be_billed(provider, gateway):
    cut_off = 408, 502, 504, 520, 524
    for status in (307, 400, 401, 402, 404, 413, 429, 500, 503, 529, *cut_off):
        provider.send(b"No.", status=status)
        assert await may_be_billed(gateway) == (status in cut_off), status


async def test_output_that_the_server_could_not_parse_may_be_billed(provider, gateway):
    provider.send(json.dumps({"error": {"code": "tool_use_failed"}}).encode(), status=400)
    assert await may_be_billed(gateway)


async def test_a_request_that_was_never_sent_is_free(provider, gateway):
    await provider.__aexit__()
    failed = await failure(gateway)
    assert (failed.code, failed._may_be_billed) == ("connection_failed", False)


async def test_a_request_with_no_whole_reply_may_be_billed_and_is_sent_once(provider, gateway, api):
    scripts = [
        ([OPENING[api]], {}),
        ([], {"status": None, "then": "drop"}),  # on the connection that the first has left open
        ([OPENING[api]], {"then": "drop"}),
        ([b"data: {broken\n\n"], {}),
        ([error("api_error")], {}),
        ([error("content_filter")], {}),
    ]
    for steps, options in scripts:
        provider.send(*steps, **options)
        assert await may_be_billed(gateway), (steps, options)
    assert len(provider.received) == len(scripts)


@pytest.mark.parametrize("status", [None, 200])
async def test_a_silent_server_may_bill(provider, status):
    provider.send(status=status, then="hang")
    async with provider.gateway(idle_timeout_s=0.02) as gateway:
        assert await may_be_billed(gateway)


@pytest.mark.parametrize("kind", ["overloaded_error", "rate_limit_error", "invalid_request_error"])
async def test_a_refusal_in_a_stream_is_free_until_there_is_output(provider, gateway, api, kind):
    provider.send(OPENING[api], error(kind))
    assert not await may_be_billed(gateway)
    provider.send(OPENING[api], HALF_A_CALL[api], error(kind))
    assert await may_be_billed(gateway)


async def test_a_request_is_not_sent_again_once_there_is_output(provider, gateway, api):
    provider.send(OPENING[api], HALF_A_CALL[api], error("invalid_request_error", TOO_HIGH))
    assert await may_be_billed(gateway, max_generation_tokens=9000)
    assert len(provider.received) == 1

    provider.send(OPENING[api], error("invalid_request_error", TOO_HIGH))
    assert not await may_be_billed(gateway, max_generation_tokens=9000)
    assert len(provider.received) > 2


async def test_a_reply_that_is_too_large_may_be_billed(provider, gateway, api):
    provider.send(OPENING[api], HALF_A_CALL[api])
    failed = await failure(gateway, request(limits=Limits(stream_event_bytes=20)))
    assert (failed.code, failed._may_be_billed) == ("limit_exceeded", True)


async def test_a_forbidden_call_may_be_billed(provider):
    provider.send(delta(content="Let me see."), fragment(0, "a", "look", "{}"), STOP)
    async with provider.gateway("gpt-5") as gateway:
        look = ToolSpec("look", "Look.", {"type": "object"})
        assert await may_be_billed(gateway, withheld_tools=[look])
