"""A real `ar serve`, called with httpx so that a bug in FaasClient cannot hide one in it."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.cli.command import AR, PATIENCE_S

ROOT = "/serverless/v1/functions"
NAME = "0@svc@demo"
URN = f"sn:cn:yrk:default:function:{NAME}:latest"
INVOKE = f"{ROOT}/{URN}/invocations"
SSE = {"Accept": "text/event-stream"}
MINIMAL = {"name": NAME, "runtime": "python3.11", "handler": "demo.handler"}
SPEC = MINIMAL | {
    "kind": "faas",
    "cpu": 300,
    "memory": 128,
    "timeout": 600,
    "storageType": "local",
    "codePath": ".",
    "enableSessionCtx": True,
}
# Each test sends the lines that its handler is to run.
HANDLER = """
import os, subprocess, sys, time

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def handler(event, context):
    names = {**globals(), "context": context, "write": context.get_stream().write, "out": event}
    exec(event.get("do", ""), names)
    return names["out"]
"""


class Server:
    def __init__(self, process: subprocess.Popen[str], address: str, http: httpx.Client) -> None:
        self.process, self.address, self.http = process, address, http

    def deploy(self, **changes: object) -> dict:
        reply = self.http.post(ROOT, json=SPEC | changes)
        assert reply.status_code == 200, reply.text
        return reply.json()["function"]

    def call(self, code: str, context: str = "") -> httpx.Response:
        return self.http.post(INVOKE, json={"do": code}, headers=SSE | in_context(context))

    def value(self, expression: str, context: str = "") -> object:
        reply = self.http.post(
            INVOKE, json={"do": f"out = {expression}"}, headers=in_context(context)
        )
        assert reply.status_code == 200, reply.text
        return reply.json()

    @contextmanager
    def begin(self, code: str, context: str = "") -> Iterator[tuple[str, Iterator[str]]]:
        """Start a call, and yield its first payload and an iterator over the remaining lines."""
        headers = SSE | in_context(context)
        with self.http.stream("POST", INVOKE, json={"do": code}, headers=headers) as reply:
            lines = filter(None, reply.iter_lines())
            yield next(lines).removeprefix("data: "), lines


def in_context(context: str) -> dict[str, str]:
    return {"X-Session-Context": json.dumps({"sessionCtx": context})} if context else {}


@contextmanager
def serving(folder: Path, *options: str, **env: str) -> Iterator[Server]:
    """Run `ar serve` in `folder`, with stderr in `serve.log`, and SIGKILL it after the block."""
    with (
        open(folder / "serve.log", "a") as log,
        subprocess.Popen(
            [AR, "serve", "--port", "0", *options],
            cwd=folder,
            env=os.environ | {"YR_JWT_TOKEN": ""} | env,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            address = process.stdout.readline().removeprefix("Serving on ").strip()
            assert address.startswith("127.0.0.1:"), (folder / "serve.log").read_text()
            url = f"http://{address}"
            with httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False) as http:
                yield Server(process, address, http)
        finally:
            process.kill()


def is_gone(pid: object) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:  # gone, or a system with no /proc
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        return False
