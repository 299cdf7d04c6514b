"""Reading a request's body in bounded memory."""

from starlette.requests import Request


async def read_body(request: Request, limit: int) -> tuple[bytes, int]:
    """The body, if it is within the limit, and its size.

    Too long a one is still read to its end, or the client would see a reset and not the reply.
    """
    body, size = bytearray(), 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= limit:
            body += chunk
    return bytes(body), size
