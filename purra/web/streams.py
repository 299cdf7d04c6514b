"""Server-sent events, with keep-alives."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from sse_starlette import EventSourceResponse

from purra.core.values.errors import PurraError
from purra.web import errors
from purra.web.errors import Problem

# The fields of one event: its `data`, and perhaps its `id` and the name of the `event`.
Frame = dict[str, str]


def stream(
    frames: AsyncGenerator[Frame, None], keep_alive_s: float, on_error: Callable[[Problem], Frame]
) -> EventSourceResponse:
    """The status has been sent by the time of an error, so `on_error` makes it the last frame."""

    async def guarded() -> AsyncGenerator[Frame, None]:
        try:
            async with aclosing(frames):
                async for frame in frames:
                    yield frame
        except PurraError as error:
            yield on_error(errors.describe(error)[1])

    return EventSourceResponse(guarded(), ping=keep_alive_s, sep="\n")
