"""`ar runs list` and `ar runs pending`."""

from datetime import UTC, datetime

from ar_cli.output.console import Console
from purra import Agent, Image, Message
from purra.testing import ScriptedModel
from tests.cli import agents, billing, bookings
from tests.cli.command import ar
from tests.cli.runs.fleet import (
    data,
    fill,
    ids,
    is_old_store_unchanged,
    refusal,
    replace_commit,
    rows,
    use_old_store,
)

ACME = {"tenant": "acme"}


def test_list_shows_the_error_the_input_and_what_was_spent():
    fill({"failed": "Oslo\n  fail", "long": "fail " + "x" * 300})
    fill({"hostile": agents.HOSTILE}, agents.parrot)
    fill({"flow": "Ann"}, bookings.greeting)
    earlier = [Message("user", "Hi"), Message("assistant", "Hello")]
    picture = Message("user", ["See", Image(b"\x89PNG\r\n\x1a\n")])
    fill({"chat": [*earlier, picture]}, Agent(ScriptedModel(lambda _: "Seen.", images=True)))
    printed = ar("runs", "list").stdout
    table, listed = rows(printed), {it["run_id"]: it for it in data("list")}
    cells = [table["failed"][name] for name in ("COST", "IN", "OUT", "ERROR", "INPUT")]
    assert cells == ["0.0045", "1000", "100", "quota_exceeded", '"Oslo fail"']
    assert table["long"]["INPUT"] == f'"fail {"x" * 35}"...'
    assert (table["hostile"]["IN"], table["hostile"]["ERROR"]) == ("unknown", "")
    assert printed.replace("\n", "").isprintable()
    assert (listed["failed"]["input"], len(listed["long"]["input"])) == ("Oslo\n  fail", 200)
    assert listed["chat"]["input"] == "See [image: image/png, 8 bytes]"
    assert "Ann" in listed["flow"]["input"]


def test_list_filters_and_pages():
    fill({"a": "fail", "b": "pay", "c": "email"}, labels=ACME)
    between = datetime.now(UTC).isoformat()
    fill({"d": "pay", "e": "fail"}, labels=ACME | {"tier": "gold"})
    fill({"f": "fail"})
    either = "--status", "failed", "--status", "waiting"
    assert ids("list", *either) == [*"fedba"]
    assert ids("list", *either, "--label", "tenant=acme", "--since", between) == [*"ed"]
    assert ids("list", "--label", "tenant=acme", "--label", "tier=gold") == [*"ed"]
    first = ar("runs", "list", *either, "--limit", "3")
    last = ar("runs", "list", *either, "--limit", "2", "--after", "d")
    assert (list(rows(first.stdout)), "There are more" in first.stderr) == ([*"fed"], True)
    assert (list(rows(last.stdout)), last.stderr) == ([*"ba"], "")
    assert data("usage", *either, "--label", "tenant=acme")["total"]["runs"] == 4
    for bad in ("--status", "asleep", *either), ("--label", "tenant="), ("--since", "3"):
        assert refusal("list", *bad) == (2, "invalid_argument")


def test_an_unreadable_run_is_marked_and_only_first_commits_are_read():
    fill(dict.fromkeys(["damaged", "new", "late", "sound"], "email"))
    replace_commit("damaged", b"\0", first=True)
    replace_commit("new", b'[1.0,0.0,[{"kind":"run.teleported"},{"kind":"run.x"}]]', first=True)
    replace_commit("late", b"\0", first=False)
    assert [(it["unreadable"], it["input"]) for it in data("list")] == [
        (None, "email"),
        (None, "email"),
        ("run_too_new", None),
        ("store_damaged", None),
    ]
    assert rows(ar("runs", "list").stdout)["new"]["NOTE"] == "unreadable: run_too_new"


def test_an_old_store_is_listed_in_full_and_left_as_it_was():
    use_old_store()
    failed = data("list", "--status", "failed")
    assert failed and all(it["error_code"] and it["usage"] and it["input"] for it in failed)
    approval = rows(ar("runs", "pending").stdout)["approval"]
    assert approval["AGE"] and "approval" in ids("pending", "--agent", approval["AGENT"])
    assert ids("list", "--label", "a=b") == ids("pending", "--agent", "nobody") == []
    assert refusal("delete", "--status", "completed") == (2, "invalid_argument")
    assert refusal("approve", "--agent", approval["AGENT"]) == (2, "invalid_argument")
    assert is_old_store_unchanged()


def test_pending_shows_and_filters_by_what_an_item_belongs_to(clock):
    fill({"refund": "refund"}, billing.plain, session="s-1", labels=ACME | {"desk": "A 1"})
    fill({"ask": "ask", "send": "send"}, billing.plain)
    between = datetime.now(UTC).isoformat()
    fill({"pay": "pay"}, labels=ACME)
    clock.skip(2 * 3600)
    refund = rows(ar("runs", "pending").stdout)["refund"]
    cells = [refund[name] for name in ("AGE", "AGENT", "SESSION", "LABELS")]
    assert cells == ["2.0h", "agent", "s-1", "'desk=A 1' tenant=acme"]
    assert refund["EXPIRES"].endswith("(in 22.0h)")
    for options, expected in {
        "--label tenant=acme": ["refund", "pay"],
        "--label tenant=acme --agent travel": ["pay"],
        "--session s-1": ["refund"],
        "--tool send": ["send"],
        "--kind input --kind uncertain": ["ask", "send"],
        f"--since {between}": ["pay"],
    }.items():
        assert ids("pending", *options.split()) == expected
    assert refusal("pending", "--kind", "question") == (2, "invalid_argument")


def test_the_next_page_of_pending_follows_even_a_run_that_has_been_decided():
    fill({"a": "pay"})
    fill({"b": "Go"}, agents.double_payer)
    fill({"c": "pay", "d": "pay"})
    first = ar("runs", "pending", "--limit", "2")
    assert [line[0] for line in first.stdout.splitlines()[1:]] == [*"abb"]
    assert first.stderr == "There are more. Add --after b\n"
    assert ids("pending", "--after", "b") == [*"cd"]
    data("cancel", "b")
    last = ar("runs", "pending", "--limit", "2", "--after", "b")
    assert (list(rows(last.stdout)), last.stderr) == ([*"cd"], "")
    assert refusal("pending", "--after", "gone") == (1, "unknown_run")


def test_only_a_table_on_a_terminal_is_paged_unasked(monkeypatch):
    monkeypatch.setattr("ar_cli.actions.stored_runs._PENDING_ON_A_TERMINAL", 2)
    monkeypatch.setattr("purra.operations.pending_items._PAGE", 2)
    fill(dict.fromkeys("abcde", "pay"))
    assert list(rows(ar("runs", "pending").stdout)) == [*"abcde"]
    monkeypatch.setattr(Console, "is_terminal", True)
    assert ids("pending") == [*"abcde"]
    shown = ar("runs", "pending")
    assert (list(rows(shown.stdout)), "--after b" in shown.stderr) == ([*"ab"], True)
