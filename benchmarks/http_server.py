"""A provider on loopback, whose every answer is a Chat Completions stream of 100 words.

python -m benchmarks.http_server

It prints its base URL, and serves until its parent ends.
"""

import asyncio
import json
import os
import re
from contextlib import suppress

WORDS = 100
GAP_S = 0.02  # 50 tokens a second
HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"cache-control: no-cache\r\ntransfer-encoding: chunked\r\n\r\n"
)


def frame(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def chunk(delta: dict | None, finish: str | None = None, usage: dict | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    fields = {
        "id": "chatcmpl-B7tq0Zk3VnR8sYd2LmXw5HfJc9aPe",
        "object": "chat.completion.chunk",
        "created": 1760000000,
        "model": "scripted",
        "service_tier": "default",
        "system_fingerprint": "fp_5c1e07a9d3",
        "choices": [] if delta is None else [choice],
        "usage": usage,
    }
    return frame(json.dumps(fields, separators=(",", ":")))


USAGE = {"prompt_tokens": 8, "completion_tokens": WORDS, "total_tokens": 8 + WORDS}
WRITES = [
    HEAD + chunk({"role": "assistant", "content": "", "refusal": None}),
    *[chunk({"content": "word "})] * WORDS,
    chunk({}, "stop") + chunk(None, usage=USAGE) + frame("[DONE]") + b"0\r\n\r\n",
]


async def serve() -> None:
    parent = os.getppid()
    # One clock paces every stream: a timer for each would cost more than a client does.
    streams = {}

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
                streams[writer.transport] = iter(WRITES)
        writer.close()

    server = await asyncio.start_server(accept, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    while os.getppid() == parent:
        for transport, writes in list(streams.items()):
            if not transport.is_closing() and (data := next(writes, None)):
                transport.write(data)
            else:
                del streams[transport]
        await asyncio.sleep(GAP_S)


if __name__ == "__main__":
    asyncio.run(serve())
