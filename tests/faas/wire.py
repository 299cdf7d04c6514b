"""A server that answers with literal bytes, and the replies of openYuanrong's contract."""

import json
import socketserver
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from http.client import parse_headers

URN = "sn:cn:yrk:default:function:0@svc@demo:latest"
DONE = b"data: [DONE]\n\n"
SSE = "text/event-stream"
BOOM = b'{"code":4001,"message":"Fail to run user call handler. err: boom."}'
FUNCTION = b'{"name":"0@svc@demo","functionVersionUrn":"%s","revisionId":"20260822101500123"}' % (
    URN.encode()
)
CREATED = b'{"code":0,"message":"SUCCESS","function":%s}' % FUNCTION
UPDATED = b'{"code":0,"message":"","result":%s}' % FUNCTION
NOT_FOUND = b'{"code":4115,"message":"function [0@svc@demo] is not found. check input parameters"}'
TOO_BIG = b"the size of request body is beyond maximum:6291456, body size:7000000"
# An error before any write: the status, and the frame.
EARLY_ERRORS = [
    (500, BOOM),
    (500, b'{"code":150424,"message":"function metadata not found","trace_id":"T"}'),
    (400, b'{"code":200400,"message":"parsing an URN error: bad","trace_id":"T"}'),
    (500, b'{"code":4140,"message":"%s","trace_id":"T"}' % TOO_BIG),
    (500, rb'{"code":4037,"message":"\"session context ID is too long\"","trace_id":"T"}'),
    (500, b'{"code":200500,"message":"failed to marshal request data: x","trace_id":"T"}'),
]

# The server sends each bytes item, and waits for each Event to be set.
Reply = Iterable[bytes | threading.Event]


def head(status: int = 200, content_type: str = SSE, extra: str = "") -> bytes:
    return (
        f"HTTP/1.1 {status} X\r\nContent-Type: {content_type}\r\n{extra}"
        "Transfer-Encoding: chunked\r\n\r\n"
    ).encode()


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def reply(*parts: bytes, status: int = 200, content_type: str = SSE, extra: str = "") -> Reply:
    """Each part is an HTTP chunk, which the client reads alone however TCP joins them."""
    return [head(status, content_type, extra), *map(chunk, filter(None, parts)), chunk(b"")]


def bytewise(body: bytes, **options) -> Reply:
    return reply(*(bytes([byte]) for byte in body), **options)


def frames(*payloads: object) -> bytes:
    encoded = (each if isinstance(each, bytes) else json.dumps(each).encode() for each in payloads)
    return b"".join(b"data: %s\n\n" % each for each in encoded)


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


class Server(socketserver.ThreadingTCPServer):
    """Gives its replies in order, one to a connection."""

    def __init__(self, *replies: Reply) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.replies = list(replies)
        self.requests: list[Request] = []
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()

    @property
    def bodies(self) -> list[object]:
        return [json.loads(request.body) for request in self.requests]

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self) -> None:
        method, path, _ = self.rfile.readline().decode().split(" ")
        headers = {name.lower(): value for name, value in parse_headers(self.rfile).items()}
        body = self.rfile.read(int(headers["content-length"]))
        self.server.requests.append(Request(method, path, headers, body))
        try:
            for step in self.server.replies.pop(0):
                if isinstance(step, bytes):
                    self.wfile.write(step)
                    continue
                while not (step.wait(0.005) or self.server.closing.is_set()):
                    pass
        except ConnectionError:
            pass  # a client may hang up
