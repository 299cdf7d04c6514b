"""Spreads concurrent requests over several httpx2 connection pools.

A pool visits all of its connections at the start and the end of each request. With 2,000 streams in
one pool, that blocks the event loop for so long that connecting times out.
"""

import time
from collections.abc import AsyncIterator, Callable

import httpx2

_REQUESTS_PER_SHARD = 32


class ShardedTransport(httpx2.AsyncBaseTransport):
    """Sends each request through the first pool that has room, and adds pools as needed."""

    def __init__(
        self, new_pool: Callable[[], httpx2.AsyncHTTPTransport], keep_alive_s: float
    ) -> None:
        self._new_pool = new_pool
        self._keep_alive_s = keep_alive_s
        self._shards: list[_Shard] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        shard = next((it for it in self._shards if it.requests < _REQUESTS_PER_SHARD), None)
        if shard is None:
            self._shards.append(shard := _Shard(self._new_pool()))
        shard.requests += 1
        try:
            await self._close_expired_shards()
            response = await shard.pool.handle_async_request(request)
        except BaseException:
            shard.release()
            raise
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _ReleasingStream(response.stream, shard)
        return response

    async def aclose(self) -> None:
        while self._shards:
            await self._shards.pop().pool.aclose()

    async def _close_expired_shards(self) -> None:
        # A pool closes its expired connections only when it is used, which after a burst is never.
        cutoff = time.monotonic() - self._keep_alive_s
        for shard in [it for it in self._shards if it.is_unused_since(cutoff)]:
            if shard in self._shards and shard.is_unused_since(cutoff):  # still, after an await
                self._shards.remove(shard)
                await shard.pool.aclose()


class _Shard:
    def __init__(self, pool: httpx2.AsyncHTTPTransport) -> None:
        self.pool = pool
        self.requests = 0  # in flight
        self._released_at = time.monotonic()

    def release(self) -> None:
        self.requests -= 1
        self._released_at = time.monotonic()

    def is_unused_since(self, moment: float) -> bool:
        return not self.requests and self._released_at < moment


class _ReleasingStream(httpx2.AsyncByteStream):
    """A response body that frees its place in a shard when it is closed."""

    def __init__(self, stream: httpx2.AsyncByteStream, shard: _Shard) -> None:
        self._stream = stream
        self._shard: _Shard | None = shard

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        if self._shard:
            self._shard.release()
            self._shard = None
        await self._stream.aclose()
