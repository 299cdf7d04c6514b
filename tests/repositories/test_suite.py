"""The conformance suite catches broken stores, and works in a project that is not ours."""

import asyncio
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from purra import MemoryRepository
from purra.repositories import Lease
from purra.testing import (
    LabelConformance,
    PriorityConformance,
    QueueConformance,
    QuotaConformance,
    RepositoryConformance,
    TimerConformance,
)
from purra.testing.repository_suite import steps
from tests import ROOT


class Unfenced(MemoryRepository):
    async def append(self, commit):
        token = commit.token and self._row(commit.run_id).token
        return await super().append(replace(commit, token=token))


class Unconditional(MemoryRepository):
    async def append(self, commit):
        return await super().append(replace(commit, after=self._row(commit.run_id).seq))


class StarvesDecisions(MemoryRepository):
    async def append(self, commit):
        return commit.after == self._row(commit.run_id).seq and await super().append(commit)


class ChecksThenClaims(MemoryRepository):
    async def claim(self, run_id, lease_s):
        if (await self.head(run_id)).lease_left_s:
            return None
        await asyncio.sleep(0)
        self._row(run_id).lease_until = 0
        return await super().claim(run_id, lease_s)


class CountsTokensFromOne(MemoryRepository):
    async def create(self, run):
        await super().create(run)
        self._row(run.run_id).token = 1
        return Lease(run.run_id, 1, run.config)


class MixesTenants(MemoryRepository):
    async def create(self, run):
        return await super().create(replace(run, binding=None))


class CutsAtNul(MemoryRepository):
    async def append(self, commit):
        return await super().append(replace(commit, data=commit.data.partition(b"\0")[0]))


class Deaf(MemoryRepository):
    def watch(self, run_id, listener):
        return lambda: None


@pytest.mark.parametrize(
    ("broken", "name", "arguments"),
    [
        (Unfenced, "a_takeover_fences_the_old_owner", {}),
        (Unconditional, "one_of_racing_appends_wins", {}),
        (StarvesDecisions, "a_decision_goes_after_commits_without_a_summary", {}),
        (ChecksThenClaims, "one_of_racing_claims_wins", {}),
        (CountsTokensFromOne, "an_owner_of_a_deleted_run_has_no_hold_on_its_namesake", {}),
        (MixesTenants, "a_session_keeps_its_binding", {"status": "completed"}),
        (CutsAtNul, "any_bytes_make_the_round_trip", {"data": b"a\0b"}),
        (Deaf, "the_last_of_a_burst_is_heard", {}),
    ],
)
async def test_a_broken_store_fails(broken, name, arguments, monkeypatch):
    test = getattr(RepositoryConformance(), f"test_{name}")
    sound, unsound = MemoryRepository(), broken()
    await test(sound, sound, **arguments)
    if broken is Deaf:
        monkeypatch.setattr(steps, "PATIENCE_S", 0.02)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        await test(unsound, unsound, **arguments)


class SleepsThroughDecisions(MemoryRepository):
    async def put_to_sleep(self, lease, *, seq, until):
        return await super().put_to_sleep(lease, seq=self._row(lease.run_id).seq, until=until)


class OnlyReleases(MemoryRepository):
    async def put_to_sleep(self, lease, *, seq, until):
        await self.release(lease)
        return True


class DecisionsEndLeases(MemoryRepository):
    async def append(self, commit):
        if commit.token is None:
            self._row(commit.run_id).lease_until = 0
        return await super().append(commit)


@pytest.mark.parametrize(
    ("broken", "name"),
    [
        (SleepsThroughDecisions, "a_decision_that_races_it_is_never_slept_through"),
        (OnlyReleases, "a_sleeping_run_has_no_owner_and_cannot_be_claimed"),
        (DecisionsEndLeases, "a_decision_leaves_the_lease_of_a_run_that_has_woken"),
    ],
)
async def test_a_store_with_broken_timers_fails(broken, name):
    store = broken()
    with pytest.raises(AssertionError):
        await getattr(TimerConformance(), f"test_{name}")(store, store)


class DropsPriorities(MemoryRepository):
    async def create(self, run):
        return await super().create(replace(run, priority=max(0, run.priority)))


class ChecksOneLabel(MemoryRepository):
    async def list_runs(self, *, labels, **filters):
        return await super().list_runs(labels=dict([*labels.items()][:1]), **filters)


class PagesByRun(MemoryRepository):
    async def pending(self, *, after=None, **filters):
        page = await super().pending(after=after, **filters)
        return [item for item in page if not after or item.run_id != after.run_id]


class ParksPastEvents(MemoryRepository):
    async def join_session(self, lease, *, seq):
        return await super().join_session(lease, seq=self._row(lease.run_id).seq)


class ForgetsCommitKeys(MemoryRepository):
    async def append(self, commit):
        return await super().append(replace(commit, key=None))


class ChargesBeforeItAppends(MemoryRepository):
    async def append(self, commit):
        await self.change_quotas(commit.quota_changes)
        return await super().append(replace(commit, quota_changes=()))


@pytest.mark.parametrize(
    ("broken", "name", "arguments"),
    [
        (DropsPriorities, "the_highest_priority_comes_first_and_then_the_oldest", []),
        (ChecksOneLabel, "a_run_must_have_every_label", []),
        (PagesByRun, "no_item_is_skipped_when_the_last_of_a_page_has_gone", ["decided"]),
        (ParksPastEvents, "it_is_not_parked_past_an_event_that_its_owner_has_not_seen", []),
        (ForgetsCommitKeys, "one_of_racing_messages_with_a_key_is_taken", []),
        (ChargesBeforeItAppends, "a_commit_that_is_not_appended_changes_nothing", []),
    ],
)
async def test_a_store_with_a_broken_option_fails(broken, name, arguments):
    class Suites(LabelConformance, PriorityConformance, QueueConformance, QuotaConformance):
        pass

    store = broken()
    with pytest.raises(AssertionError):
        await getattr(Suites(), f"test_{name}")(store, store, *arguments)


_SETTINGS = """
[pytest]
asyncio_mode = strict
asyncio_default_fixture_loop_scope = function
filterwarnings = error
"""

_PROJECT = """
import pytest_asyncio
from purra import MemoryRepository
from purra.testing import RepositoryConformance

class Forgetful(MemoryRepository):
    async def history(self, run_id):
        return (await super().history(run_id))[-1:]

class TestMine(RepositoryConformance):
    @pytest_asyncio.fixture
    async def repository(self):
        async with Forgetful() as repository:
            yield repository
"""


@pytest.mark.slow
def test_it_runs_in_strict_mode_and_explains_failures(tmp_path):
    (tmp_path / "test_mine.py").write_text(_PROJECT)
    (tmp_path / "pytest.ini").write_text(_SETTINGS)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "pytest_asyncio.plugin",
            "-p",
            "no:cacheprovider",
        ],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout, done.stderr
    verdict = done.stdout.splitlines()[-1]
    assert verdict.startswith("2 failed, ") and "skipped" not in verdict, done.stdout
    assert "assert [b'a'] == [b'c', b'a']" in done.stdout
