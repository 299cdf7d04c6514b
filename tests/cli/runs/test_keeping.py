"""`ar runs export` and `ar runs prune`, and what `ar runs delete` leaves in the file."""

import asyncio
import json
import os
import stat
from pathlib import Path

import pytest

from purra.testing import replay
from tests.cli import trips
from tests.cli.command import ar
from tests.cli.runs.fleet import (
    data,
    fill,
    is_old_store_unchanged,
    refusal,
    sql,
    statuses,
    use_old_store,
)


def test_an_export_is_private_and_can_be_replayed():
    fill({"job-1": "Oslo scout"})
    done = ar("runs", "export", "job")
    assert done.stdout == "Run job-1 is exported to job-1.export.json\n"
    assert "private text" in done.stderr
    assert stat.S_IMODE(os.stat("job-1.export.json").st_mode) == 0o600
    assert data("export", "job", "--to", "trip.json") == {"run_id": "job-1", "path": "trip.json"}
    assert asyncio.run(replay(trips.travel, "trip.json")) == []
    assert asyncio.run(replay(trips.travel.replace(instructions="Be rude."), "trip.json"))


def test_an_export_harms_neither_the_store_nor_another_folder():
    fill({"../a/b": "scout"})
    Path("link").symlink_to("runs.db")
    for path in "runs.db", "./runs.db-wal", "link", "", "-", "/dev/fd/999":
        assert refusal("export", "..", "--to", path) == (2, "invalid_argument")
    assert refusal("export", "..", "--to", "missing/file") == (1, "write_failed")
    [child] = [it["child_run_id"] for it in data("show", "..")["timeline"] if it["child_run_id"]]
    assert refusal("export", child) == (2, "invalid_argument")
    assert data("export", "..")["path"] == "___a_b.export.json"


def test_prune_counts_and_then_deletes_only_old_runs_that_have_ended():
    fill({"old": "email", "failed": "fail", "waiting": "pay"}, labels={"tenant": "acme"})
    fill({"other": "email"})
    sql(
        "UPDATE runs SET updated_at = updated_at - 40 * 86400, created_at = created_at - 40 * 86400"
    )
    fill({"recent": "email"}, labels={"tenant": "acme"})
    assert ar("runs", "prune", "--older-than", "30d", "--dry-run").stdout == "Would prune 3 Runs.\n"
    assert data("prune", "--older-than", "6w") == {"pruned": 0, "dry_run": False}
    assert len(statuses()) == 5
    done = ar("runs", "prune", "--older-than", "30d", "--label", "tenant=acme", "--json")
    assert json.loads(done.stdout) == {"pruned": 2, "dry_run": False}
    assert done.stderr.startswith("Pruned ") and done.stderr.endswith(" so far.\n")
    assert list(statuses()) == ["recent", "other", "waiting"]


@pytest.mark.parametrize(
    "options", [[], [""], ["30"], ["0m"], ["-1d"], ["0s", "--label", "tenant="]]
)
def test_prune_needs_an_age_with_a_unit(options):
    fill({"run": "email"})
    arguments = ["--older-than", *options] if options else []
    assert (refusal("prune", *arguments)[0], list(statuses())) == (2, ["run"])


def test_a_dry_run_leaves_an_old_store_as_it_was():
    use_old_store()
    counted = data("prune", "--older-than", "0s", "--dry-run")["pruned"]
    assert counted and is_old_store_unchanged()
    assert data("prune", "--older-than", "0s")["pruned"] == counted == 14 - len(statuses())


def test_a_delete_that_finds_no_run_leaves_an_old_store_as_it_was():
    use_old_store()
    for how in ["gone"], ["gone", "lost"], ["--agent", "gone", "--yes"]:
        ar("runs", "delete", *how)
        assert is_old_store_unchanged(), how


@pytest.mark.parametrize("how", [["a", "b"], ["--status", "completed"], ["--session", "chat"]])
def test_deleted_text_is_in_no_file(how):
    fill({"a": "Secretville", "b": "Secretville"}, session="chat")
    fill({"kept": "pay"})
    assert b"Secretville" in Path("runs.db").read_bytes()
    assert ar("runs", "delete", *how, "--yes").returncode == 0
    assert not any(b"Secretville" in path.read_bytes() for path in Path().iterdir())


def test_copy_counts_one_run_in_the_singular():
    fill({"a": "fail"})
    first, second = (ar("runs", "copy", "--to", "new.db").stdout for _ in range(2))
    assert first.startswith("Copied 1 Run; 0 were there already.")
    assert second.startswith("Copied 0 Runs; 1 was there already.")
