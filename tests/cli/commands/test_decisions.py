"""`ar runs approve --arguments`, `resolve` and `steer`, and what is shown of the Run afterwards."""

import json
import shlex
from pathlib import Path

import pytest

from purra.process import clock
from tests.cli import billing
from tests.cli.billing import CARD, DAY_S, target
from tests.cli.command import ar, paid, stored_runs, submit
from tests.cli.commands.test_runs import data, store  # noqa: F401 (a fixture)


def steps(*wanted, run_id="r"):
    timeline = data("show", run_id)["timeline"]
    return [(it["step"], it["outcome"]) for it in timeline if it["step"] in wanted]


def refused(code, exit_code, *arguments):
    """Returns the error's text, having checked that the store is as it was."""
    before = data("list")
    done = ar("runs", *arguments)
    assert (done.returncode, done.stdout) == (exit_code, "")
    assert done.stderr.splitlines()[-1].startswith(f"error [{code}]"), done.stderr
    assert data("list") == before
    return done.stderr.splitlines()[-1]


def printed_command(text, start):
    [line] = [line for line in text.splitlines() if line.startswith(f"  {start}")][:1]
    return shlex.split(line)[1:]


def test_an_approver_lowers_the_amount():
    submit(billing.plain, "run-1", message="refund")
    [item] = data("pending")
    for _ in range(2):
        done = ar("runs", "approve", "r", item["call_id"], "--arguments", '{"cents": 300}')
        assert (done.returncode, done.stdout.endswith(': refund {"cents": 300}\n')) == (0, True)
    refused("already_decided", 1, "approve", "r", item["call_id"])
    assert ar("resume", target("plain"), "r").returncode == 0
    assert paid() == [300]
    rows = [(it["step"], it["outcome"], it["text"]) for it in data("show", "r")["timeline"]]
    assert [row for row in rows if row[2].startswith("refund {")] == [
        ("approval", "approved by ada", 'refund {"cents":700}'),
        ("amendment", "amended by ada", 'refund {"cents":300}'),
        ("tool", "done", 'refund {"cents":300}'),
    ]


def test_an_amendment_is_reviewed_again():
    submit(billing.plain, "run-1", message="refund")
    data("approve", "r", "--arguments", '{"cents": 99999}')
    assert "[refund] denied by a review\n" in ar("resume", target("plain"), "r").stderr
    assert (paid(), steps("tool")) == ([], [("tool", "failed (denied)")])


def test_bad_arguments_approve_nothing():
    submit(billing.plain, "run-1", message="refund")
    for text in "", "{", "null", "[]", '{"cents": NaN}', "{}", '{"cents": "x"}', "[" * 5000:
        refused("invalid_argument", 2, "approve", "r", "--arguments", text)


def test_the_note_and_the_expiry_are_shown_and_the_expiry_holds(monkeypatch):
    waiting = ar("run", target("plain"), "refund")
    [item] = data("pending")
    run_id = item["run_id"]
    for text in waiting.stderr, ar("runs", "show", run_id).stdout, ar("runs", "pending").stdout:
        assert "Over the limit. ok\\u001b" in text and "(in 24.0h)" in text
        assert text.replace("\n", "").isprintable()
    monkeypatch.setattr(clock, "ahead_s", DAY_S + 1)
    late = ar("runs", "approve", run_id)
    assert (late.returncode, late.stderr.startswith("error [approval_expired]")) == (1, True)
    assert (ar("resume", target("plain"), run_id).returncode, paid()) == (0, [])
    assert steps("approval", run_id=run_id) == [("approval", "expired")]


def test_resuming_an_overdue_run_says_that_the_approval_expired(monkeypatch):
    submit(billing.plain, "run-1", message="refund")
    monkeypatch.setattr(clock, "ahead_s", DAY_S + 1)
    done = ar("resume", target("plain"), "r")
    assert (done.returncode, "[refund] the approval expired" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    ("option", "outcome"), [("--result", "done"), ("--error", "failed (tool_error)")]
)
def test_the_printed_command_resolves_a_call(option, outcome):
    waiting = ar("run", target("plain"), "export")
    assert (waiting.returncode, "[export] waiting for its result" in waiting.stderr) == (4, True)
    *command, _, _ = printed_command(waiting.stderr, "ar runs resolve")
    assert f"{option} " in waiting.stderr and "--target" not in waiting.stderr
    for _ in range(2):
        assert ar(*command, option, "a.csv").stdout.startswith("Resolved call ")
    refused("already_decided", 1, *command[1:], option, "b.csv")
    done = ar(*printed_command(waiting.stderr, "ar resume"))
    assert (done.returncode, done.stdout.endswith("a.csv\n"), paid()) == (0, True, ["export"])
    assert steps("tool", "external", run_id=command[2]) == [
        ("tool", "result comes later"),
        ("external", "resolved by ada"),
        ("tool", outcome),
    ]


def test_a_late_result_settles_a_write_that_timed_out(monkeypatch):
    submit(billing.plain, "run-1", message="export")
    [item] = data("pending")
    monkeypatch.setattr(clock, "ahead_s", DAY_S + 1)
    assert "ar runs reconcile" in ar("resume", target("plain"), "r").stderr
    data("resolve", "r", item["call_id"], "--result", "a.csv")
    assert ar("resume", target("plain"), "r").stdout == "export | a.csv\n"


def test_only_an_open_call_is_resolved():
    submit(billing.plain, "run-1", message="refund")
    [item] = data("pending")
    refused("not_pending", 1, "resolve", "r", "--result", "x")
    refused("not_pending", 1, "resolve", "r", item["call_id"], "--result", "x")
    refused("unknown_call", 1, "resolve", "r", "nope", "--error", "x")
    for options in [], ["--result", "x", "--error", "y"]:
        assert ar("runs", "resolve", "r", *options).returncode == 2


def test_a_waiting_run_is_steered_once_for_each_key():
    submit(billing.plain, "run-1", message="export")
    first = ar("runs", "steer", "r", "as CSV", "--key", "k", "--by", "grace")
    assert first.stdout == "Steered Run run-1.\n"
    assert first.stderr == "The Run reads the message once its pending items are decided.\n"
    assert data("steer", "r", "as CSV", "--key", "k")["repeated"]
    refused("invalid_argument", 2, "steer", "r", " ")
    refused("invalid_argument", 2, "steer", "r", "Hi", "--key", "")
    assert steps("steer") == [("steer", "sent by grace, unread")]
    assert ar("resume", target("plain"), "r").returncode == 4
    data("resolve", "r", "--result", "a.csv")
    assert ar("resume", target("plain"), "r").stdout == "export | a.csv | as CSV\n"
    assert steps("steer") == [("steer", "sent by grace, read")]
    refused("run_ended", 1, "steer", "r", "Thanks")


@pytest.mark.parametrize(
    ("message", "command", "option"),
    [("export", "resolve", ["--result"]), ("ask", "answer", ["--value"]), ("export", "steer", [])],
)
def test_text_that_a_hook_filters_needs_the_agents_code(message, command, option):
    submit(billing.guarded, "run-1", message=message)
    decision, code = (command, "r", *option), ("--target", target("guarded"))
    assert "Add --target module:agent" in refused("config_mismatch", 1, *decision, CARD)
    refused("config_mismatch", 1, *decision, CARD, "--target", target("impostor"))
    refused("agent_not_found", 2, *decision, CARD, "--target", target("nobody"))
    assert billing.SECRET not in refused("hook_failed", 1, *decision, "crash", *code)
    data(*decision, CARD, *code)
    assert "[card]" in ar("runs", "show", "r", "--private").stdout
    assert not any(CARD.encode() in path.read_bytes() for path in Path().glob("runs.db*"))


def test_a_refused_message_is_not_stored():
    submit(billing.guarded, "run-1", message="export")
    error = refused("input_refused", 1, "steer", "r", "rude", "--target", target("guarded"))
    assert error.endswith("Please be polite.")


def test_the_printed_command_has_the_target_if_it_needs_one():
    waiting = ar("run", target("guarded"), "export")
    assert ar("runs", "show", stored_runs()[0].run_id).stdout.count("--target TARGET") == 2
    assert ar(*printed_command(waiting.stderr, "ar runs resolve")).returncode == 0


def test_a_decision_with_a_target_drives_nothing():
    submit(billing.guarded, "run-1", message="refund")
    done = ar("runs", "approve", "r", "--target", target("guarded"))
    assert done.stderr == "The Run continues under `ar worker` or `ar resume`.\n"
    last = ar("runs", "events", "r", "--private", "--json").stdout.splitlines()[-1]
    assert (json.loads(last)["kind"], paid()) == ("approval.resolved", [])


def test_a_target_filters_the_result_of_an_uncertain_write():
    submit(billing.guarded, "run-1", message="send")
    data("reconcile", "r", "--happened", CARD, "--target", target("guarded"))
    assert ar("resume", target("guarded"), "r").stdout == "send | [card]\n"
