"""Replies as the platform, which is written in Go, spells them."""

from starlette.responses import Response

from purra.core.values import jsontext


class Refusal(Exception):
    """One of the platform's numbered errors. Only the frontend's own carry a trace id."""

    def __init__(self, status: int, code: int, message: str, *, traced: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.traced = traced

    def body(self, trace_id: str = "") -> bytes:
        fields = {"code": self.code, "message": self.message}
        return go_json(fields | {"trace_id": trace_id} if self.traced else fields)


def go_json(value: object) -> bytes:
    """Compact, which is how a client tells an error from a handler's return value."""
    text = jsontext.encode(value)
    for char in "<>&\u2028\u2029":
        text = text.replace(char.encode(), b"\\u%04x" % ord(char))
    return text


def json_reply(body: bytes, status: int = 200) -> Response:
    return Response(body, status, media_type="application/json; charset=utf-8")
