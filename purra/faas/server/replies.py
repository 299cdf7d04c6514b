"""Formats replies and errors byte for byte as the platform, which is written in Go, does."""

from starlette.responses import Response

from purra.core.values import jsontext


class PlatformError(Exception):
    """An error reply, with the platform's numeric code.

    `traced` adds the trace id, which the platform does only for errors raised by its frontend.
    """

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
    """Encode JSON as Go does: compact, and with HTML characters escaped.

    Clients rely on the compact form to tell an error from a Python handler's return value.
    """
    text = jsontext.encode(value)
    for char in "<>&\u2028\u2029":
        text = text.replace(char.encode(), b"\\u%04x" % ord(char))
    return text


def json_reply(body: bytes, status: int = 200) -> Response:
    return Response(body, status, media_type="application/json; charset=utf-8")
