"""`ar worker`, under real signals."""

import signal
from pathlib import Path

import pytest

from tests.cli import agents, troubles
from tests.cli.command import PATIENCE_S, agent, ar, paid, started, stored_runs, submit, until

DB = "--db", "runs.db"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_hands_the_runs_back(number: int) -> None:
    """The lease outlasts the test's timeout, so `ar resume` works only if it was released."""
    submit(agents.patient_parrot, "run-1", "run-2", message="pause", start=False)
    with started("worker", agent("patient_parrot"), *DB, "--concurrency", "1") as worker:
        until(lambda: stored_runs()[1].usage.model_calls)
        worker.send_signal(number)
        out, err = worker.communicate(timeout=PATIENCE_S)
    assert (worker.returncode, out, err.splitlines()[-1]) == (0, "", "Stopped.")
    assert stored_runs()[0].usage.model_calls == 0
    Path("go").touch()
    assert ar("resume", agent("patient_parrot"), "run-1", *DB).stdout.endswith("You said: pause\n")


@pytest.mark.slow
def test_sigterm_lets_a_write_end() -> None:
    submit(agents.wirer, "run-1", start=False)
    with started("worker", agent("wirer"), *DB) as worker:
        until(paid)
        worker.terminate()
        assert any("Handing" in line for line in worker.stderr)
        Path("go").touch()
        assert worker.wait(PATIENCE_S) == 0
    assert ar("resume", agent("wirer"), "r", *DB).stdout == "Results: wired\n"
    assert paid() == ["wired"]


@pytest.mark.slow
def test_a_write_is_not_repeated_after_sigkill() -> None:
    submit(agents.wirer, "run-1", start=False)
    with started("worker", agent("wirer"), *DB) as worker:
        until(paid)
        worker.kill()
    done = ar("resume", agent("wirer"), "r", *DB)
    assert (done.returncode, "ar runs reconcile run-1" in done.stderr) == (4, True)
    ar("runs", "reconcile", "r", "--happened", "receipt 7", *DB)
    assert ar("resume", agent("wirer"), "r", *DB).stdout == "Results: receipt 7\n"
    assert paid() == ["wired"]
    assert "interrupted" in ar("runs", "show", "r", *DB).stdout


@pytest.mark.slow
def test_cancel_outwaits_a_dead_owner() -> None:
    submit(agents.wirer, "run-1", start=False)
    with started("worker", agent("wirer"), *DB) as worker:
        until(paid)
        worker.kill()
    assert "ar runs reconcile" in ar("runs", "cancel", "r", *DB).stdout
    assert stored_runs()[0].status == "canceled"


@pytest.mark.slow
def test_each_run_that_fails_or_is_passed_over_gets_a_line() -> None:
    run_ids = [f"run-{number}" for number in range(45)]
    submit(agents.parrot.replace(tools=[agents.weather]), "old", start=False)
    submit(agents.parrot, *run_ids, message="fail", start=False)
    with started("worker", agent("parrot"), *DB) as worker:
        until(lambda: all(run.ended or run.blocked for run in stored_runs()))
        worker.terminate()
        err = worker.communicate(timeout=PATIENCE_S)[1]
    lines = [line for line in err.split("\n") if line.startswith("warning: ")]
    failed = [line.split()[2] for line in lines if "failed with provider_error: It broke" in line]
    assert (sorted(failed), len(lines)) == (sorted(run_ids), 46)
    assert "warning: Passed over Run old with config_mismatch: " in err
    assert err.replace("\n", "").isprintable()


@pytest.mark.slow
def test_a_crashing_tool_is_logged_with_its_traceback() -> None:
    submit(troubles.crasher, "run-1", start=False)
    with started("worker", troubles.target("crasher"), *DB) as worker:
        until(lambda: stored_runs()[0].ended)
        worker.terminate()
        err = worker.communicate(timeout=PATIENCE_S)[1]
    assert stored_runs()[0].status == "completed"
    assert err.count("\n  | Traceback (most recent call last):\n") == 2
    assert all(part in err for part in ("in crash\n", "\n  | warning: forged", "\\u202egnp.exe"))
    assert (err.count("\nwarning: "), err.replace("\n", "").isprintable()) == (2, True)


def test_a_worker_needs_a_store() -> None:
    done = ar("worker", agent("parrot"))
    assert (done.returncode, "--db" in done.stderr) == (2, True)
