"""However HTTP frames a body, the reply is the same, and only a healthy connection is reused."""

import asyncio

import pytest

from purra.core.values.errors import ModelError
from purra.core.values.model import TextDelta
from tests.models.provider import HELLO, Provider, ask, delta, failure, request

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: Chunked\r\n\r\n"
END = b"0\r\n\r\n"


def chunk(data: bytes, extra: bytes = b"") -> bytes:
    return b"%X%b\r\n%b\r\n" % (len(data), extra, data)


class Wire(Provider):
    """Answers every request with the same raw bytes, `step` at a time."""

    def __init__(self, wire: bytes, step: int) -> None:
        super().__init__()
        self.writes = [wire[at : at + step] for at in range(0, len(wire), step)]

    async def _answer(self, reader, writer) -> bool:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        self.writer = writer
        for data in self.writes:
            writer.write(data)
            await writer.drain()
            await asyncio.sleep(0)
        return True


@pytest.mark.parametrize("step", [1, 4096])
@pytest.mark.parametrize(
    "wire",
    [
        CHUNKED + chunk(HELLO[:9], b" ") + chunk(HELLO[9:], b";a=b") + END,
        CHUNKED + chunk(HELLO) + b"0\r\nx-trailer: 1\r\n\r\n",
        CHUNKED.replace(b"\r", b"") + chunk(HELLO) + END,
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + CHUNKED + chunk(HELLO) + END,
        OK + b"content-length: %d\r\n\r\n" % len(HELLO) + HELLO,
    ],
    ids=["extensions", "trailer", "bare newlines", "early hints", "length"],
)
async def test_a_valid_body_leaves_the_connection_usable(wire, step):
    async with Wire(wire, step) as provider, provider.gateway() as gateway:
        assert [(await ask(gateway)).text for _ in range(2)] == ["Hello"] * 2
        assert provider.accepted == 1


async def test_bytes_on_an_idle_connection_retire_it():
    async with Wire(CHUNKED + chunk(HELLO) + END, 4096) as provider, provider.gateway() as gateway:
        assert (await ask(gateway)).text == "Hello"
        provider.writer.write(OK)
        assert (await ask(gateway)).text == "Hello"
        assert provider.accepted == 2


async def test_bytes_that_come_with_the_end_of_the_body_cost_one_retry():
    wire = CHUNKED + chunk(HELLO) + END + OK
    async with Wire(wire, len(wire)) as provider, provider.gateway() as gateway:
        assert (await ask(gateway)).text == "Hello"
        error = await failure(gateway)
        assert (error.code, error.retryable) == ("connection_failed", True)
        assert (await ask(gateway)).text == "Hello"
        assert provider.accepted == 2


@pytest.mark.parametrize("rest", [b"zz\r\n", b"0\r\nx: " + b"y" * 300_000], ids=["size", "trailer"])
async def test_broken_framing_comes_after_the_deltas_before_it(rest):
    wire, parts = CHUNKED + chunk(delta(content="a")) + rest, []
    async with Wire(wire, len(wire)) as provider, provider.gateway() as gateway:
        with pytest.raises(ModelError) as caught:
            async for part in gateway.stream(request()):
                parts.append(part)
    assert (parts, caught.value.code) == ([TextDelta("a")], "truncated_stream")
