"""`ar serve`: the check of a function's imports at its deploy, and `--reload`."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.cli.command import PATIENCE_S, ar, started, until
from tests.cli.serving import HANDLER, ROOT, SPEC, is_gone, serving

pytestmark = pytest.mark.slow

# Its import tells the test that it has begun, and then waits to be let go.
HELD_IMPORT = f"{HANDLER}\nopen(f'importing-{{os.getpid()}}', 'w').close()\nwait_for('go')\n"


def deploy(server, *options, **changes):
    return ar("deploy", "-s", json.dumps(SPEC | changes), "--server", server.address, *options)


def importers():
    return [path.name.partition("-")[2] for path in Path().glob("importing-*")]


def log():
    return Path("serve.log").read_text()


@pytest.mark.parametrize(
    ("source", "place", "cause"),
    [
        ("\ndef (", "demo.py, line 2", "SyntaxError"),
        ("\n\nimport absent", "demo.py, line 3", "No module named 'absent'"),
        ("import json\njson.loads('{')", "demo.py, line 2", "JSONDecodeError"),
        ("import helper\nhelper.fail()", "helper.py, line 2", "ZeroDivisionError"),
        ("import garbled", "garbled.py, line 3", "SyntaxError"),
        ("raise SystemExit(0)", "demo.py, line 1", "SystemExit"),
        ("import os; os._exit(0)", "demo.py", "ended the process"),
        ("handler = 1", "demo.py", "has no function 'handler'"),
        ("import os; int(os.environ['API_KEY'])", "demo.py, line 1", "'***'"),
    ],
)
def test_code_that_cannot_be_imported_fails_the_deploy(server, source, place, cause):
    Path("demo.py").write_text(source)
    Path("helper.py").write_text("def fail():\n    1 / 0\n")
    Path("garbled.py").write_text("\n\nx = = 1\n")
    done = deploy(server, environment={"API_KEY": "open-sesame", "MAX_TOKENS": "1"})
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("error [import_failed]: ") and place in line and cause in line
    assert server.http.get(ROOT).json()["result"]["total"] == 0


def test_a_failed_update_leaves_the_function_and_its_instance_as_they_were(server):
    before, pid = server.deploy(), server.value("os.getpid()")
    Path("hooks.py").write_text("1 / 0")
    done = deploy(server, "--update", extendedHandler={"initializer": "hooks.prepare"})
    assert (done.returncode, "hooks.py, line 1" in done.stderr) == (1, True)
    assert server.http.get(ROOT).json()["result"]["functions"] == [before]
    assert server.value("os.getpid()") == pid


def test_the_check_has_a_session_context_and_runs_no_hook(server):
    source = "os.environ['YR_SESSION_CTX_ID']\ndef prepare(_): open('prepared', 'w').close()"
    Path("demo.py").write_text(HANDLER + source)
    done = deploy(server, extendedHandler={"initializer": "demo.prepare"})
    assert (done.returncode, done.stderr, Path("prepared").exists()) == (0, "", False)


def test_a_slow_import_is_deployed_with_a_warning_and_its_process_ended(server):
    Path("demo.py").write_text(HELD_IMPORT)
    done = deploy(server, timeout=1)
    assert (done.returncode, "still being imported after 1 s" in done.stderr) == (0, True)
    assert all(map(is_gone, importers()))


def test_of_two_deploys_that_are_checked_at_once_only_one_is_stored(server):
    Path("demo.py").write_text(HELD_IMPORT)
    with ThreadPoolExecutor() as threads:
        posts = [threads.submit(server.http.post, ROOT, json=SPEC) for _ in range(2)]
        until(lambda: len(importers()) == 2)
        Path("go").touch()
    assert sorted(post.result().json()["code"] for post in posts) == [0, 4101]


def test_reload(tmp_path):
    def write_code(word):
        Path("code/parts").mkdir(parents=True, exist_ok=True)
        Path("code/parts/word.py").write_text(f"WORD = {word}")

    def saying(word):
        return lambda: f'"{word}"' in server.call("out = WORD", "a").text

    write_code("'one'")
    Path("code/demo.py").write_text(source := f"{HANDLER}\nfrom parts.word import WORD\n")
    Path("demo.py").write_text(HELD_IMPORT)
    with serving(tmp_path, "--reload") as server, ThreadPoolExecutor() as threads:
        server.deploy(codePath="code")
        held = "write(str(os.getpid())); wait_for('go'); out = WORD"
        with server.begin(held, "a") as (pid, rest):
            Path("code/runs.db").write_text("not code")
            write_code("'two'")
            until(saying("two"))
            Path("code/go").touch()
            assert list(rest) == ['data: "one"', "data: [DONE]"]
        until(lambda: is_gone(pid))
        assert "word.py has changed" in log() and "runs.db" not in log()

        write_code("= 1")
        until(lambda: "word.py, line 1: SyntaxError" in log())
        until(lambda: server.call("", "a").status_code == 500)
        write_code("'three'")
        until(saying("three"))

        shutil.rmtree("code")
        until(lambda: server.call("", "a").status_code == 500)
        Path("code").mkdir()
        Path("code/demo.py").write_text(source)
        for word in "four", "five":
            write_code(repr(word))
            until(saying(word))

        # A signal ends the watchers, and a check that is under way.
        post = threads.submit(server.http.post, ROOT, json=SPEC | {"name": "0@svc@slow"})
        until(importers)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE_S) == 130
        assert post.result().json()["message"] == "the server is stopping"
    assert all(map(is_gone, importers()))


def test_without_reload_an_instance_keeps_its_code(server):
    server.deploy()
    pid = server.value("os.getpid()")
    Path("demo.py").write_text("def handler(event, context): return 'new'")
    assert server.value("0", "another context") == "new"
    assert server.value("os.getpid()") == pid


def test_json_gives_the_address_and_reload_watches_what_was_deployed_before():
    Path(".purra").mkdir()
    stored = {SPEC["name"]: {"spec": SPEC, "revision": "1"}}
    Path(".purra/functions.json").write_text(json.dumps(stored))
    with started("serve", "--port", "0", "--json", "--reload") as process:
        address = json.loads(process.stdout.readline())["server"]
        assert httpx.get(f"http://{address}{ROOT}", trust_env=False).status_code == 200
        Path("demo.py").write_text(HANDLER)
        assert "demo.py has changed" in process.stderr.readline()
