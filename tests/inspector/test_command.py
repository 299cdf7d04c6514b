"""`ar ui` as a process: what it prints, how it stops, and its pages in the wheel."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from examples import demo
from purra import SqliteRepository
from tests.cli.command import AR, ar, until
from tests.examples.test_support_desk import ClaimsToRefund
from tests.inspector.support import PATIENCE_S, TOKEN

ROOT = Path(__file__).parents[2]
BOT = """
import asyncio
from purra import Agent
from purra.testing import ScriptedModel

agent = Agent(ScriptedModel(lambda request: [asyncio.Event().wait]))
"""


@contextmanager
def serving(command, folder, **env):
    """The process, the line that it printed, and a client that has signed in."""
    pipe, env = subprocess.PIPE, os.environ | {"PURRA_UI_TOKEN": ""} | env
    with (
        subprocess.Popen(command, cwd=folder, env=env, stdout=pipe, stderr=pipe, text=True) as ui,
        httpx.Client(trust_env=False, verify=False, timeout=PATIENCE_S) as http,
    ):
        try:
            line = ui.stdout.readline()
            found = re.search(r"(http://127\.0\.0\.1:\d+)/\?token=[\w-]{32,}", line)
            assert found, ui.communicate()
            http.base_url = found[1]
            http.headers["Purra-Key"] = http.get(found[0]).headers["location"].partition("=")[2]
            yield ui, line, http
        finally:
            ui.kill()


@pytest.mark.slow
def test_sigterm_hands_back_a_run_that_a_page_is_following(tmp_path):
    (tmp_path / "bot.py").write_text(BOT)
    command = [AR, "ui", "bot:agent", "--db", "runs.db", "--port", "0", "--json"]
    with serving(command, tmp_path, PURRA_UI_TOKEN=TOKEN) as (ui, line, http):
        assert json.loads(line)["url"].endswith(f"/?token={TOKEN}")
        http.post("/act/send", json={"text": "Hello", "key": "0" * 20, "session": "s"})
        until(lambda: "Hello" in http.get("/chat?session=s").text)
        ui.terminate()
        out, err = ui.communicate(timeout=PATIENCE_S)
    assert (ui.returncode, out, err.splitlines()[1:]) == (0, "", ["Stopped."])
    assert TOKEN not in err

    async def head():
        async with SqliteRepository(tmp_path / "runs.db") as runs:
            return await runs.head("ui-" + "0" * 20)

    left = asyncio.run(head())
    assert (left.status, left.lease_left_s) == ("running", 0)


@pytest.mark.slow
def test_the_pages_are_served_from_the_installed_wheel_until_ctrl_c(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*install, "-t", site, *tmp_path.glob("*.whl")], check=True, capture_output=True)
    # These marks show that the files come from there, and not from the source tree.
    for path in [*site.glob("purra/inspector/static/*"), *site.glob("purra/inspector/*/base.html")]:
        path.write_text(path.read_text() + "installed")

    (tmp_path / "bot.py").write_text(BOT)
    command = [AR, "ui", "bot:agent", "--port", "0"]
    with serving(command, tmp_path, PYTHONPATH=str(site), PURRA_DB="") as (ui, _, http):
        for address in "/", "/inbox", "/chat?session=s":
            page = http.get(address).text
            assert page.endswith("installed")
        files = set(re.findall(r'"(/static/[^"]+)"', page))
        assert {Path(it).suffix for it in files} >= {".css", ".js"}
        assert all(http.get(it).text.endswith("installed") for it in files)
        ui.send_signal(signal.SIGINT)
        assert "held in memory" in ui.communicate(timeout=PATIENCE_S)[1]
    assert ui.returncode == 0


@pytest.mark.slow
def test_the_command_that_the_demo_prints_opens_its_runs(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "my shop").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PURRA_MODEL", "scripted")
    monkeypatch.setattr(demo, "from_name", claims_to_refund)
    demo.main()
    command = capsys.readouterr().out.splitlines()[-1]
    with serving(["sh", "-c", f"exec {command}"], folder, PATH=os.defpath) as (_, _, http):
        assert len(set(re.findall(r'"/run\?id=(\w+)"', http.get("/").text))) == len(demo.TURNS)


def claims_to_refund(name):
    return ClaimsToRefund()


def test_mistakes_are_one_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        cases = [
            (["--port", "0"], {}, 2, "invalid_argument"),
            (["--port", "0", "--db", "runs.db"], {}, 1, "store_missing"),
            (["--port", "0", "nobody:agent"], {}, 2, "agent_not_found"),
            (["--port", port, "--db", "runs.db"], {}, 1, "address_unavailable"),
            (["--db", "runs.db"], {"PURRA_UI_TOKEN": "hunter2"}, 2, "invalid_argument"),
        ]
        for arguments, env, exit_code, code in cases:
            done = ar("ui", *arguments, **env)
            assert (done.returncode, done.stdout) == (exit_code, "")
            assert done.stderr.startswith(f"error [{code}]: ") and done.stderr.count("\n") == 1
            assert "hunter2" not in done.stderr
    assert not list(tmp_path.iterdir())
