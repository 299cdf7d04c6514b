"""`ar run` with a person at the keyboard."""

import asyncio
import json
import signal

import pytest

from purra import Run, SqliteRepository
from tests.cli.command import AR, agent, ar, paid, stored_runs
from tests.cli.terminal import Terminal

pytestmark = pytest.mark.slow

CTRL_C, CTRL_D = "\x03", "\x04"
QUESTION = "Approve pay? [y/N] "


def ar_run(name: str, *message: str) -> Terminal:
    return Terminal(AR, "run", agent(name), *message, "--db", "runs.db")


@pytest.mark.parametrize(
    ("keys", "payees", "code", "status"),
    [
        ("y\n", ["Ann"], 0, "completed"),
        ("yesterday\n YES\n", ["Ann"], 0, "completed"),
        ("n\n", [], 0, "completed"),
        ("\n", [], 0, "completed"),
        (CTRL_D, [], 4, "waiting"),
        (CTRL_C, [], 130, "canceled"),
    ],
)
def test_answers_to_an_approval(keys: str, payees: list[str], code: int, status: str) -> None:
    with ar_run("payer", "Pay Ann") as terminal:
        terminal.expect('pay {"to": "Ann"}')
        terminal.expect(QUESTION)
        assert paid() == []
        terminal.type(keys)
        assert terminal.exit_code() == code
    assert (paid(), stored_runs()[0].status) == (payees, status)


def test_each_call_gets_its_own_question() -> None:
    with ar_run("double_payer", "Pay both") as terminal:
        for payee, keys in [("Ann", "n\n"), ("Bob", "y\n")]:
            terminal.expect(f'"{payee}"')
            terminal.expect(QUESTION)
            terminal.type(keys)
        assert terminal.exit_code() == 0
        assert terminal.screen.count(QUESTION) == 2
    assert paid() == ["Bob"]


def test_an_approved_call_runs_though_the_next_is_left_undecided() -> None:
    with ar_run("double_payer", "Pay both") as terminal:
        for keys in ("y\n", CTRL_D):
            terminal.expect(QUESTION)
            terminal.type(keys)
        assert terminal.exit_code() == 4
    assert paid() == ["Ann"]
    assert [item.arguments for item in stored_runs()[0].pending] == [{"to": "Bob"}]


def test_a_yes_typed_ahead_approves_nothing() -> None:
    with ar_run("payer") as terminal:
        terminal.expect("> ")
        terminal.type("Pay Ann\ny\n")
        terminal.expect(QUESTION)
        terminal.type("n\n")
        terminal.expect("[pay] rejected")
    assert paid() == []


def test_a_decision_from_another_process_stands() -> None:
    async def reject() -> None:
        async with SqliteRepository("runs.db") as runs:
            [item] = await runs.pending()
            await (await Run.open(runs, item.run_id)).reject(item.call_id)

    with ar_run("payer", "Pay Ann") as terminal:
        terminal.expect(QUESTION)
        asyncio.run(reject())
        terminal.type("y\n")
        terminal.expect("already rejected")
        assert terminal.exit_code() == 0
    assert paid() == []


def test_the_question_shows_exactly_what_will_run() -> None:
    with ar_run("hostile_payer", "Pay") as terminal:
        terminal.expect(QUESTION)
        shown = terminal.screen.split("\n")[-2]
        terminal.type("y\n")
        assert terminal.exit_code() == 0
    assert shown.isascii() and shown.isprintable()
    assert paid() == [json.loads(shown[shown.index("{") :])["to"]]


@pytest.mark.parametrize(("keys", "code"), [("/exit\n", 0), (CTRL_D, 0), (CTRL_C, 130)])
def test_a_chat_remembers_until_it_is_left(keys: str, code: int) -> None:
    with ar_run("parrot") as terminal:
        for line, reply in [("one", "one"), ("二", "one | 二")]:
            terminal.expect("> ")
            terminal.type(f"{line}\n")
            terminal.expect(f"You said: {reply}\n")
        terminal.expect("> ")
        terminal.type(keys)
        assert terminal.exit_code() == code


def test_ctrl_c_stops_a_reply_but_not_the_chat() -> None:
    with ar_run("parrot") as terminal:
        for _ in range(2):
            terminal.expect("> ")
            terminal.type("pause\n")
            terminal.expect("Thinking.")
            terminal.type(CTRL_C)
            terminal.expect("The Run was canceled.")
        terminal.expect("> ")
        terminal.type("hello\n/exit\n")
        assert terminal.exit_code() == 0
    assert sorted(run.status for run in stored_runs()) == ["canceled", "canceled", "completed"]


def test_a_question_is_asked_and_answered() -> None:
    with ar_run("asker", "Weather?") as terminal:
        terminal.expect("The agent asks: Which city?")
        for keys in ("\n", "Oslo\n"):
            terminal.expect("Your answer: ")
            terminal.type(keys)
        terminal.expect("Results: Oslo")
        assert terminal.exit_code() == 0
        assert terminal.screen.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("keys", "code", "status"), [("Oslo\n", 0, "completed"), (CTRL_C, 130, "waiting")]
)
def test_resume_asks_too_and_ctrl_c_leaves_the_run(keys: str, code: int, status: str) -> None:
    ar("run", agent("asker"), "Weather?", "--db", "runs.db")
    run_id = stored_runs()[0].run_id
    with Terminal(AR, "resume", agent("asker"), run_id, "--db", "runs.db") as terminal:
        terminal.expect("Your answer: ")
        terminal.type(keys)
        assert terminal.exit_code() == code
    assert stored_runs()[0].status == status


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_write() -> None:
    with ar_run("stuck", "Go") as terminal:
        terminal.expect("[stick] stuck")
        terminal.type(CTRL_C)
        terminal.expect("Ctrl-C again")
        terminal.type(CTRL_C)
        assert terminal.exit_code() == -signal.SIGINT
