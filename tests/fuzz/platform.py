"""Damaged frames, error reports and function specs."""

import json
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from purra.faas.errors import refusal
from purra.faas.frames import Frames, NotAStream
from purra.faas.server import spec as server
from purra.faas.server.replies import PlatformError, go_json
from purra.faas.spec import advice_on_missing, read_spec, with_session_context
from purra.models.http.endpoint import Endpoint
from tests.fuzz.mutate import reshape, scramble, split

REPORT = {"code": 4002, "message": '{"code": 1, "message": "failed"}', "trace_id": "t"}
PAYLOADS = [b"hi", b"", b"a\n\nb\n", b'{"kind": "run.started"}', b'{"code":4002,"message":"no"}']
SPEC = {
    "name": "0@demo@agent",
    "runtime": "python3.11",
    "handler": "app.handler",
    "kind": "faas",
    "cpu": 300,
    "memory": 128,
    "timeout": 60,
    "storageType": "local",
    "codePath": "code",
    "environment": {"A": "b"},
    "minInstance": "0",
    "enableSessionCtx": True,
}
ENDPOINT = Endpoint("http://127.0.0.1:1", "/", connect_timeout_s=1, idle_timeout_s=1)


def damage(random, value):
    if random.random() < 0.7:
        return reshape(random, value)
    encoding = random.choice(["utf-8", "utf-8", "utf-16"])
    return scramble(random, json.dumps(value).encode(encoding))


def frames(random, folder):
    payloads = [*random.choices(PAYLOADS, k=random.randint(0, 4)), b"[DONE]"]
    body = scramble(random, b"".join(b"data: %b\n\n" % payload for payload in payloads))
    options = {"may_fail": random.random() < 0.5, "max_bytes": random.choice([30, 10**6])}

    def read(chunks):
        reader = Frames(**options)
        return [piece for chunk in chunks for piece in reader.feed(chunk)], reader.done, reader.held

    try:
        assert read([body]) == read(split(random, body))
    except NotAStream:
        return "not a stream"


def report(random, folder):
    raise refusal(ENDPOINT, random.choice([200, 400, 404, 500]), damage(random, REPORT))


def spec_file(random, folder):
    (path := folder / "spec.json").write_bytes(data := damage(random, SPEC))
    spec = read_spec(random.choice([str(path), data.decode(errors="surrogateescape")]))
    advice_on_missing(with_session_context(spec))


def posted_spec(random, folder):
    try:
        fields = server.decode_fields(damage(random, SPEC))
        go_json(list(server.warnings_for(server.read_spec(fields), fields, folder)))
    except PlatformError as refused:
        refused.body()
        return "refused"


@asynccontextmanager
async def target():
    with tempfile.TemporaryDirectory() as folder:

        async def attempt(random):
            return random.choice([frames, report, spec_file, posted_spec])(random, Path(folder))

        yield attempt
