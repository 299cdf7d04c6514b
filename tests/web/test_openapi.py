"""schemathesis drives the app from its own OpenAPI description."""

import asyncio
import re
from itertools import cycle

import pytest

from purra import SqliteRepository, web
from purra.web.routes import ENDPOINTS
from tests import ROOT
from tests.components import unavailable
from tests.web.service import CALLERS, authorize, serving
from tests.web.shop import shop

pytestmark = pytest.mark.slow

SCHEMATHESIS = ROOT / ".cache/schemathesis/bin/schemathesis"
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance,unsupported_method"
)


def with_real_runs(agent, statuses):
    """Made-up ids would all be 404, so two requests in three go to a new Run that waits."""
    app = web.app(agent, authorize=authorize)
    messages = cycle(["Refund A17", "Ask me", None, "Ship A17", "Refund A17", None])

    async def redirect(scope, receive, send):
        match = re.fullmatch(r"/runs/[^/]+(/calls/[^/]+|/[a-z]+)?", scope["path"])
        if match and (message := next(messages)):
            run = await agent.submit(message, labels=CALLERS["kim"].labels)
            [item] = (await run.wait()).pending
            rest = re.sub("/calls/.*", f"/calls/{item.call_id}", match[1] or "", flags=re.DOTALL)
            if rest == "/events":  # or the stream would never end
                await run.cancel()
            scope = scope | {"path": f"/runs/{run.id}{rest}"}

        async def record(message):
            if message["type"] == "http.response.start" and "route" in scope:
                statuses.add((scope["method"], scope["route"].path, message["status"]))
            await send(message)

        await app(scope, receive, record)

    return redirect


async def test_no_request_gives_a_500_or_a_reply_that_is_not_described(tmp_path):
    if not SCHEMATHESIS.exists():
        unavailable("schemathesis is not installed; `make components` installs it")
    statuses = set()
    async with (
        SqliteRepository(tmp_path / "db") as runs,
        shop(repository=runs) as agent,
        serving(with_real_runs(agent, statuses)) as service,
    ):
        process = await asyncio.create_subprocess_exec(
            *(SCHEMATHESIS, "run", f"{service.url}/openapi.json", "--no-color", "--seed=1"),
            *("--header=Authorization: Bearer kim", f"--checks={CHECKS}", "--warnings=off"),
            *("--phases=coverage,fuzzing", "--max-examples=25", "--suppress-health-check=all"),
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
        )
        report, _ = await process.communicate()
    assert process.returncode == 0, report.decode()
    assert [it for it in statuses if it[2] >= 500] == []
    assert {(it.method, it.path, it.status) for it in ENDPOINTS} <= statuses
