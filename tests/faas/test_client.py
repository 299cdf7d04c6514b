"""FaasClient against literal bytes on real sockets."""

import asyncio
import json
import logging
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from purra import Limits, PurraError
from purra.faas import FaasClient, FaasError
from tests.faas import wire
from tests.faas.wire import BOOM, DONE, URN, Server, chunk, frames, head, reply

LOOKALIKES = [
    b'{"code": 1, "message": "a Python return value"}',
    b'{"code":0,"message":"fine"}',
    b'{"code":1,"message":"m","more":1}',
    b'{"code":1,"message":',
]


async def outcome(server: Server, **options) -> tuple[list[str], PurraError | None]:
    seen = []
    try:
        async for payload in FaasClient(server.address, **options).invoke(URN, {}):
            seen.append(payload)
    except PurraError as error:
        return seen, error
    return seen, None


@pytest.mark.parametrize(
    ("status", "body", "payloads", "platform_code"),
    [
        (200, b'data: hi\n\ndata: "ok"\n\ndata: [DONE]\n\n', ["hi", '"ok"'], None),
        (200, frames(b"hi", BOOM) + DONE, ["hi"], 4001),
        (200, frames(BOOM, b'""') + DONE, [BOOM.decode(), '""'], None),
        (200, frames(BOOM + b"\n\nx") + DONE, [BOOM.decode(), "\nx"], None),
        (200, frames(" 你\r\n好 ".encode(), b"a\n\nda") + DONE, [" 你\r\n好 ", "a", "\nda"], None),
        *[(200, frames(each) + DONE, [each.decode()], None) for each in LOOKALIKES],
        *[(s, frames(each) + DONE, [], json.loads(each)["code"]) for s, each in wire.EARLY_ERRORS],
    ],
)
@pytest.mark.slow
async def test_a_reply_split_at_any_point(status, body, payloads, platform_code) -> None:
    splits = [reply(body[:at], body[at:], status=status) for at in range(len(body))]
    with Server(*splits) as server:
        for _ in splits:
            seen, error = await outcome(server)
            assert seen == payloads
            assert (error and (error.platform_code, error.status)) == (
                platform_code and (platform_code, status)
            )


@settings(deadline=None, max_examples=100)
@given(
    st.lists(
        st.lists(st.sampled_from(["\n", "\r", "data", ":", "好", "[DONE]x"])).map("".join),
        max_size=4,
    ),
    st.integers(1, 9),
)
@pytest.mark.slow
def test_joined_pieces_are_the_whole_text(payloads: list[str], size: int) -> None:
    body = frames(*(each.encode() for each in payloads)) + DONE
    with Server(reply(*(body[at : at + size] for at in range(0, len(body), size)))) as server:
        seen, error = asyncio.run(outcome(server))
    assert ("\n".join(seen), error) == ("\n".join(payloads), None)


@pytest.mark.slow
async def test_a_reply_cut_at_any_point_fails_and_is_not_repeated() -> None:
    whole = head() + chunk(frames(b"hi", BOOM) + DONE)
    cuts = [[whole[:at]] for at in range(len(whole) - len(b"\r\n"))]
    with Server(*cuts) as server:
        for count, _ in enumerate(cuts, 1):
            _, error = await outcome(server)
            assert isinstance(error, FaasError)
            assert (error.code, len(server.requests)) == ("reply_cut", count)


async def test_the_inner_code_decides() -> None:
    with Server(
        reply(frames(BOOM), DONE, extra="X-Inner-Code: 0\r\n"),
        reply(frames(b"odd"), DONE, extra="X-Inner-Code: 3003\r\n"),
    ) as server:
        assert await outcome(server) == ([BOOM.decode()], None)
        assert (await outcome(server))[1].platform_code == 3003


async def test_a_payload_past_the_limit() -> None:
    with Server(reply(frames(b"x" * 10, b"x" * 11), DONE)) as server:
        seen, error = await outcome(server, limits=Limits(stream_event_bytes=10))
    assert (seen, error.code) == (["x" * 10], "limit_exceeded")


async def test_calls_run_side_by_side() -> None:
    gate = threading.Event()
    gated = [head(), chunk(frames(b"a")), gate, chunk(frames(b"b") + DONE)]
    with Server(*[gated] * 4) as server:
        client = FaasClient(server.address)
        calls = [client.invoke(URN, {}) for _ in range(4)]
        assert await asyncio.gather(*map(anext, calls)) == ["a"] * 4
        await calls.pop().aclose()
        gate.set()
        assert [[payload async for payload in call] for call in calls] == [["b"]] * 3


async def test_the_token_reaches_the_server_alone(caplog) -> None:
    caplog.set_level(logging.DEBUG, "purra")
    with Server(reply(b'{"error":"bad: jwt.jwt.jwt"}', status=401)) as server:
        _, error = await outcome(server, token="jwt.jwt.jwt")
    assert server.requests[0].headers["x-auth"] == "jwt.jwt.jwt"
    assert "X-Auth" in caplog.text
    assert "jwt.jwt" not in caplog.text + str(error)


async def test_deploy_leaves_the_callers_spec_alone() -> None:
    spec = {"name": "0@svc@demo"}
    with Server(reply(wire.CREATED)) as server:
        assert await FaasClient(server.address).deploy(spec) == URN
    assert spec == {"name": "0@svc@demo"}


def test_the_import_is_light() -> None:
    code = "import sys; from purra.faas import FaasClient; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "purra.faas.client" in loaded
    assert not loaded & {"httpcore2", "httpx", "starlette", "uvicorn", "prompt_toolkit"}
