"""`ar serve`: starting and stopping instances, and what survives a restart."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cli.command import PATIENCE_S, ar, until
from tests.cli.serving import (
    HANDLER,
    INVOKE,
    MINIMAL,
    ROOT,
    SPEC,
    URN,
    is_gone,
    serving,
)

pytestmark = pytest.mark.slow

PID = "os.getpid()"
HELD = "write(str(os.getpid())); wait_for('go'); out = 'went'"
WENT = ['data: "went"', "data: [DONE]"]


@pytest.fixture(autouse=True)
def demo(tmp_path):
    (tmp_path / "demo.py").write_text(HANDLER)


def test_each_context_has_a_process_of_its_own(server):
    server.deploy()
    first, second, again, none = (server.value(PID, context) for context in ("a", "b", "a", ""))
    assert first == again
    assert len({first, second, none, server.process.pid}) == 4


def test_the_context_is_ignored_unless_enabled(server):
    server.deploy(enableSessionCtx=False)
    assert server.value("os.getenv('YR_SESSION_CTX_ID', 'none')", "a") == "none"


@pytest.mark.parametrize("context", ["", "a"])
def test_a_crash_fails_only_its_own_call(server, context):
    server.deploy()
    with server.begin(HELD) as (_, rest):
        crashed = server.call("os._exit(3)", context)
        assert (crashed.status_code, crashed.headers["X-Inner-Code"]) == (500, "4001")
        server.value("open('go', 'w').close()", context)
        assert list(rest) == WENT


def test_a_hung_handler_times_out_and_is_ended(server):
    server.deploy(timeout=3)
    with server.begin(HELD, "a") as (pid, rest):
        assert server.value(PID, "a") == int(pid)
        assert next(rest).startswith('data: {"code":3003,')
    until(lambda: is_gone(pid))
    assert server.value("1", "a") == 1


def test_a_client_that_stalls_or_leaves_holds_up_nobody(server):
    server.deploy()
    flood = "for _ in range(400): write('x' * 100_000 + '\\n')\nopen('done', 'w').close()"
    with server.begin(flood, "a"):
        pid = server.value(PID, "a")
        assert not Path("done").exists()  # the server does not buffer for it either
    until(Path("done").exists)
    assert server.value(PID, "a") == pid


def test_calls_wait_for_room_and_the_idlest_instance_makes_it(tmp_path):
    with serving(tmp_path, "--max-instances", "1") as server, ThreadPoolExecutor() as threads:
        server.deploy()
        with server.begin(HELD, "a") as (pid, rest):
            waiting = threads.submit(server.value, "os.path.exists('go')", "b")
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
            Path("go").touch()
            assert list(rest) == WENT
        assert waiting.result() is True
        assert is_gone(pid)


def test_idle_instances_go_unless_a_session_holds_them(tmp_path):
    with serving(tmp_path, "--idle", "0.1") as server:
        server.deploy()
        session = {"X-Instance-Session": '{"sessionID":"s","sessionTTL":600}'}
        held = server.http.post(INVOKE, json={"do": f"out = {PID}"}, headers=session).json()
        pid = server.value(PID)
        until(lambda: is_gone(pid))
        assert not is_gone(held)


def test_sigkill_ends_the_instances_and_keeps_the_deployments(tmp_path):
    stuck = (
        "child = subprocess.Popen(['sleep', '600']); write(f'{os.getpid()} {child.pid}')\n"
        "sum(range(10**12))"  # holds the GIL
    )
    with serving(tmp_path) as server:
        server.deploy()
        with server.begin(stuck) as (pids, _):
            server.process.kill()
    until(lambda: all(map(is_gone, pids.split())))
    with serving(tmp_path) as server:
        assert server.value("1") == 1


def test_ctrl_c_ends_calls_with_an_error_frame(tmp_path):
    with serving(tmp_path) as server:
        server.deploy()
        with server.begin(HELD) as (pid, rest):
            server.process.send_signal(signal.SIGINT)
            assert [line[:18] for line in rest] == ['data: {"code":4001', "data: [DONE]"]
        assert server.process.wait(PATIENCE_S) == 130
        assert is_gone(pid)
        assert Path("serve.log").read_text() == ""


def test_a_minimal_spec_runs_and_an_update_loads_new_code(server):
    deploy = "deploy", "-s", json.dumps(MINIMAL), "--server", server.address
    Path("word.py").write_text("WORD = 'old'")
    assert ar(*deploy, "--quiet").stdout == f"{URN}\n"
    assert "a cluster would refuse this spec, which lacks timeout" in Path("serve.log").read_text()
    word = "__import__('word').WORD"
    assert server.value(word, "a") == "old"
    Path("word.py").write_text("WORD = 'new'")
    with server.begin(HELD, "a") as (pid, rest):
        assert ar(*deploy, "--update").returncode == 0
        assert server.value(word, "a") == "new"
        Path("go").touch()
        assert list(rest) == WENT
    until(lambda: is_gone(pid))


def test_warnings_reach_whoever_deploys(server):
    def deploy(spec, *first):
        options = "-s", json.dumps(spec), "--server", server.address, "--quiet", "--update"
        done = ar(*first, "deploy", *options)
        assert (done.returncode, done.stdout) == (0, f"{URN}\n")
        return done.stderr

    refusal = "warning: a cluster would refuse this spec, which lacks timeout"
    assert deploy(MINIMAL).startswith(refusal)
    assert deploy(MINIMAL, "-v").count(refusal) == 1
    assert deploy(SPEC | {"handler": "absent.handler"}).startswith("warning: calls will fail")
    assert deploy(SPEC) == ""


def test_code_that_does_not_load_is_read_again(server):
    Path("demo.py").unlink()
    server.deploy()
    assert "calls will fail" in Path("serve.log").read_text()
    assert "FileNotFoundError" in server.call("", "a").text
    Path("demo.py").write_text(HANDLER)
    assert server.value("1", "a") == 1


def test_the_token_comes_from_the_environment_and_not_to_handlers(tmp_path):
    with serving(tmp_path, YR_JWT_TOKEN="sesame") as server:
        assert server.http.get(ROOT).status_code == 401
        server.http.headers["X-Auth"] = "sesame"
        server.deploy()
        assert server.value("'YR_JWT_TOKEN' in os.environ") is False
    assert "sesame" not in Path("serve.log").read_text()


def test_what_stops_it_from_starting(server):
    Path("other/.purra").mkdir(parents=True)
    port = server.address.rpartition(":")[2]
    assert "[address_unavailable]" in ar("serve", "--dir", "other", "--port", port).stderr
    assert "[folder_in_use]" in ar("serve", "--port", "0").stderr
    assert ar("serve", "--port", "0", "--dir", "absent").returncode == 2
    Path("other/.purra/functions.json").write_text("{")
    assert "[deployments_unreadable]" in ar("serve", "--dir", "other", "--port", "0").stderr
    assert Path("other/.purra/functions.json").read_text() == "{"
