"""Plans, child Runs and compactions, as `ar` shows them."""

import json
import re
from pathlib import Path

import pytest

from tests.cli.command import AR, ar, paid
from tests.cli.serving import URN
from tests.cli.terminal import Terminal

ROOT = Path(__file__).parents[3]
TEAM = "tests.cli.teams:team"
PLANNED = "Go", "--planning", "planned"


@pytest.fixture(autouse=True)
def store(empty_folder, monkeypatch):
    monkeypatch.setenv("PURRA_DB", "runs.db")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("go").touch()


def data(*arguments):
    return json.loads(ar("runs", *arguments, "--json").stdout)


def steps(timeline, kind):
    return [entry for entry in timeline if entry["step"] == kind]


def test_a_replanned_tree_is_decided_through_a_child_and_resumed():
    first = ar("run", TEAM, *PLANNED)
    assert first.returncode == 4
    assert "\x1b" not in first.stderr
    for part in "[plan] Thinking ok\\u001b", "[!] Stumble", "[billing > clerk > pay] waiting":
        assert part in first.stderr
    assert first.stderr.count("[ ] Never") == 1
    child, grandchild = re.findall(r"sub-agent, Run (\S+)", first.stderr)
    root, call = child.split(".")
    assert ar("runs", "delete", child).returncode == 2
    assert data("show", grandchild)["pending"][0]["tool"] == "pay"
    assert data("approve", f"{root[:4]}.{call[:6]}")["run_id"] == child

    second = ar("resume", TEAM, child)
    assert (second.returncode, second.stdout, paid()) == (0, "All settled.\n", ["Ann", "wired"])
    assert second.stderr.count("Look outside") == 1
    assert "[billing > clerk > pay] done" in second.stderr

    timeline = data("show", root)["timeline"]
    assert [it["outcome"] for it in steps(timeline, "step")] == ["done", "failed", "done", "done"]
    assert len(steps(timeline, "plan")) == 2
    (billing,) = steps(timeline, "child")
    (clerk,) = steps(billing["timeline"], "child")
    assert clerk["child_run_id"] == grandchild
    assert clerk["usage"] == data("show", grandchild)["usage"]
    assert billing["duration_s"] >= clerk["duration_s"] > 0
    assert "| | approval" in ar("runs", "show", root).stdout
    assert f"in {grandchild}: " in ar("runs", "events", child).stdout


def test_a_canceled_child_fails_only_its_call():
    child = re.findall(r"sub-agent, Run (\S+)", ar("run", TEAM, *PLANNED).stderr)[0]
    assert "will stop" in ar("runs", "cancel", child).stdout
    assert "[billing] failed (child_failed)" in ar("resume", TEAM, child).stderr
    assert (data("show", child)["status"], paid()) == ("canceled", [])


@pytest.mark.slow
def test_a_terminal_has_the_list_redrawn_but_never_at_a_prompt(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with Terminal(AR, "run", "tests.cli.teams:direct_team", *PLANNED) as terminal:
        terminal.expect("Approve pay? [y/N] ")
        assert "\x1b[Ja stray print" in terminal.screen
        assert "\x1b" not in terminal.screen.rpartition("Plan:")[2]
        terminal.type("y\n")
        assert terminal.exit_code() == 0
    assert "\x1b[2J" not in terminal.screen
    assert terminal.screen.count("All settled.") == 4  # once for each step
    assert "[x] Wire it" in terminal.screen.rpartition("\x1b[J")[2]


def test_a_compaction_is_told():
    assert ar("run", "tests.cli.teams:reader", "Read").returncode == 0
    timeline = data("show", data("list")[0]["run_id"])["timeline"]
    assert steps(timeline, "compaction")[0]["outcome"].endswith("messages left")


@pytest.mark.slow
def test_exec_keeps_the_checklist_from_one_call_to_the_next(server):
    Path("go").touch()
    Path("demo.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import purra.faas\n"
        "from purra.testing import ScriptedModel, call\n"
        "from tests.cli.teams import lead, team\n"
        "def reply(ask):\n"
        "    wants = ask.messages[-1].text == 'Go'\n"
        "    return call(ask.tools[-1].name) if wants else lead(ask)\n"
        "handler = purra.faas.handler(team.replace(model=ScriptedModel(reply)))\n"
    )
    server.deploy()
    target = "--agent", URN, "--server", server.address, "--output", "text"
    done = ar("exec", *target, stdin="Go\n/approve\n")
    assert (done.returncode, done.stdout) == (0, "All settled.\n"), done.stderr
    assert "[billing > clerk > pay] done" in done.stderr
    assert "[x] Pay Ann" in done.stderr
