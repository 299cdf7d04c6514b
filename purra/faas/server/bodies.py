"""Reads a request's body in bounded memory."""

from starlette.requests import Request


async def read_body(request: Request, limit: int) -> tuple[bytes, int]:
    """Return the body and its size. The body is incomplete if the size exceeds `limit`.

    An oversized body is still read to its end, or the client would get a connection reset instead
    of the error reply.
    """
    body, size = bytearray(), 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= limit:
            body += chunk
    return bytes(body), size
