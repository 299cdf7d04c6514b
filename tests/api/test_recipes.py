"""Runs the files of docs/recipes.md. Its whole programs are run by test_docs.py.

Each check has a process of its own, since Django and Celery keep their settings in globals.
"""

import json
import os
import subprocess
import sys
import textwrap
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from tests.api.test_docs import blocks_of
from tests.cli.command import PATIENCE_S, ar, started, stored_runs, until
from tests.cli.serving import NAME, SPEC, serving

pytestmark = pytest.mark.slow

FILES = {block.title: block.source for block in blocks_of("docs/recipes.md") if block.title}
ANSWER = "Your order has shipped."


@pytest.fixture(autouse=True)
def folder_with_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "PURRA_DB", "YR_JWT_TOKEN":
        monkeypatch.delenv(name, raising=False)
    for name, source in FILES.items():
        Path(name).write_text(source, "utf-8")


def python(source: str, **env: str) -> str:
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_each_file_has_a_test_here():
    tested = {"support.py", "views.py", "tasks.py", "cell", "daily.py", "keys.py", "add_key.py"}
    assert set(FILES) == tested


def test_django_views_in_several_threads_leave_their_runs_to_a_worker():
    with started("worker", "support:agent", "--db", "runs.db"):
        printed = python("""
            import json
            from concurrent.futures import ThreadPoolExecutor
            from types import SimpleNamespace

            from django.conf import settings
            from django.http import Http404
            from django.test import RequestFactory

            import views

            settings.configure()

            def call(view, user, *arguments):
                request = RequestFactory().post("/", {"message": "Where is my order?"})
                request.user = SimpleNamespace(pk=user)
                try:
                    return json.loads(view(request, *arguments).content)
                except Http404:
                    return 404

            def visit(user):
                run_id = call(views.ask, user)["run_id"]
                while (reply := call(views.status, user, run_id))["status"] == "running":
                    pass
                return [reply, call(views.status, 99, run_id), call(views.status, user, "none")]

            with ThreadPoolExecutor(3) as pool:
                print(json.dumps(list(pool.map(visit, range(3)))))
        """)
    assert json.loads(printed) == [[{"status": "completed", "answer": ANSWER}, 404, 404]] * 3


def test_a_celery_task_that_is_delivered_again_continues_its_run():
    printed = python("""
        import asyncio

        from support import open_agent
        from tasks import answer

        async def leave_unfinished():
            async with open_agent() as agent:
                await agent.submit("Hello", run_id="task-1", start=False)

        asyncio.run(leave_unfinished())
        for _ in range(2):
            print(answer.apply(["Hello"], task_id="task-1").get()["answer"])
    """)
    assert printed.splitlines() == [ANSWER, ANSWER]
    assert [run.usage.model_calls for run in stored_runs()] == [1]


def test_the_notebook_cell_runs_inside_an_event_loop():
    printed = python("""
        import ast, asyncio, pathlib

        source = pathlib.Path("cell").read_text()
        asyncio.run(eval(compile(source, "cell", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)))
    """)
    assert printed == f"{ANSWER}\n"


def test_a_daily_job_that_fires_twice_makes_one_run():
    python("""
        import datetime, runpy

        class Stopped(datetime.datetime):  # so that midnight cannot come between the two
            now = classmethod(lambda cls, zone: cls(2027, 3, 4, tzinfo=zone))

        import support
        datetime.datetime = Stopped
        for _ in range(2):
            runpy.run_path("daily.py")
    """)
    with started("worker", "support:agent", "--db", "runs.db"):
        until(lambda: stored_runs()[0].ended)
    assert [run.final_output for run in stored_runs()] == [ANSWER]


def test_the_key_is_read_from_its_file_for_each_request():
    received = []

    class Provider(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            received.append(self.headers["Authorization"])
            self.send_error(400)

    source = """
        import asyncio, contextlib, pathlib

        from keys import model
        from purra import Agent, RunFailed

        for key in "old", "new":
            pathlib.Path("key").write_text(f"{key}\\n")
            with contextlib.suppress(RunFailed):
                asyncio.run(Agent(model).invoke("Hello"))
    """
    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v1"
            python(source, API_KEY_FILE="key", OPENAI_BASE_URL=url)
        finally:
            server.shutdown()
    assert received == ["Bearer old", "Bearer new"]


def test_a_key_that_is_added_at_deploy_reaches_the_handler_and_is_stored(tmp_path):
    Path("spec.json").write_text(json.dumps(SPEC))
    Path("demo.py").write_text(
        "import os\ndef handler(event, context): return os.environ['OPENAI_API_KEY']"
    )
    spec = python(FILES["add_key.py"], OPENAI_API_KEY="made-up-key")
    with serving(tmp_path) as server:
        where = "--server", server.address
        assert ar("deploy", "-s", "-", "--update", *where, stdin=spec).returncode == 0
        assert "made-up-key" in ar("exec", "--agent", NAME, "--args", "{}", *where).stdout
        shown = ar("functions", "show", NAME, *where).stdout
    assert NAME in shown and "made-up-key" not in shown
    assert "made-up-key" in Path(".purra/functions.json").read_text()
