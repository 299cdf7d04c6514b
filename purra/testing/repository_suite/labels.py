"""Labels, the rest of a listing's line, and pages of pending items."""

from datetime import UTC, datetime, timedelta, timezone
from typing import Any, Protocol

import pytest

from purra.core.values.budgets import RunUsage
from purra.core.values.jsontext import encode
from purra.core.values.pending import Pending
from purra.repositories import RunRepository, Summary, SupportsLabels
from purra.testing.repository_suite.steps import (
    COMPLETED,
    WAITING,
    decision,
    new_run,
    refused,
    start,
    store,
)

ACME, OTHER = {"tenant": "acme"}, {"tenant": "other"}


class Store(SupportsLabels, RunRepository, Protocol):
    pass


async def _ids(repository: Store, **filters: Any) -> str:
    return "".join(info.run_id for info in await repository.list_runs(**filters))


def _asking(run_id: str, *call_ids: str) -> Summary:
    now = datetime.now(UTC)
    items = [
        Pending(run_id=run_id, kind="input", call_id=call_id, tool="ask", arguments={}, since=now)
        for call_id in call_ids
    ]
    return Summary("waiting", encode(items))


async def _ask(repository: Store, run_id: str, items: int, labels: dict[str, str] = ACME) -> None:
    call_ids = [f"{run_id}{n}" for n in range(items)]
    await store(repository, new_run(run_id, labels=labels), _asking(run_id, *call_ids))


async def _calls(repository: Store, **filters: Any) -> str:
    return " ".join(item.call_id for item in await repository.pending(**filters))


class Labels:
    async def test_it_says_that_it_keeps_labels(self, repository: Store) -> None:
        assert repository.supports_labels is True

    @pytest.mark.parametrize("text", ["a", "A b", "'; --%_?$1", '"\\.[0]', "é🐈" * 32])
    async def test_a_label_is_kept_and_matched_as_it_was_given(
        self, repository: Store, peer: Store, text: str
    ) -> None:
        labels = {text: text, "long": "🐈" * 200}
        await start(repository, new_run("a", session="chat", labels=labels))
        await start(repository, new_run("b", labels={text: f"{text} "}))
        await start(repository, new_run("c"))
        assert [info.labels for info in await peer.list_runs()][::2] == [{}, labels]
        for wanted in {text: text}, labels:
            assert await _ids(peer, labels=wanted) == "a"
            assert await _ids(peer, labels=wanted, session="chat") == "a"

    async def test_a_run_must_have_every_label(self, repository: Store, peer: Store) -> None:
        gold = {"plan": "gold"}
        for run_id, labels in zip("abcd", [ACME, ACME | gold, OTHER | gold, {}], strict=True):
            await start(repository, new_run(run_id, labels=labels))
        assert await _ids(peer, labels=ACME) == "ba"
        assert await _ids(peer, labels=ACME | gold) == "b"
        assert await _ids(peer, labels={"tenant": "gold"}) == ""
        assert await _ids(peer, labels={}) == "dcba"

    async def test_labels_combine_with_the_other_filters(
        self, repository: Store, peer: Store
    ) -> None:
        await store(repository, new_run("a", session="chat", labels=ACME), COMPLETED)
        await store(repository, new_run("b", session="chat", labels=OTHER), WAITING)
        await store(repository, new_run("c", agent="clerk", labels=ACME), WAITING)
        await start(repository, new_run("d", labels=ACME))
        cases: list[tuple[dict[str, Any], str]] = [
            ({"status": "waiting"}, "c"),
            ({"status": "running"}, "d"),
            ({"agent": "agent"}, "da"),
            ({"agent": "agent", "status": "completed"}, "a"),
            ({"session": "chat"}, "a"),
            ({"prefix": "c"}, "c"),
            ({"prefix": "b"}, ""),
            ({"limit": 2}, "dc"),
            ({"after": "c"}, "a"),
            ({"after": "d", "status": "completed"}, "a"),
            ({"since": datetime(2000, 1, 1, tzinfo=UTC)}, "dca"),
        ]
        for filters, expected in cases:
            assert await _ids(peer, labels=ACME, **filters) == expected, filters

    async def test_a_deleted_run_leaves_no_label_to_its_namesake(
        self, repository: Store, peer: Store
    ) -> None:
        await store(repository, new_run("a", labels=ACME), COMPLETED)
        await repository.delete("a")
        await start(repository, new_run("a", labels=OTHER))
        assert (await _ids(peer, labels=ACME), await _ids(peer, labels=OTHER)) == ("", "a")

    async def test_since_goes_by_the_time_that_is_listed(
        self, repository: Store, peer: Store
    ) -> None:
        # Copied Runs need not arrive in order of age. The fractions round up, and down.
        for run_id, at in ("a", 1.7e9 + 8e-7), ("b", 1.6e9), ("c", 1.8e9 + 2e-7), ("d", 1.5e9):
            await start(repository, new_run(run_id, at=at))
        infos = await peer.list_runs()
        for info in infos:
            for microseconds in 0, 1:
                since = info.created_at + timedelta(microseconds=microseconds)
                since = since.astimezone(timezone(timedelta(hours=9)))
                expected = [it for it in infos if it.created_at >= since]
                assert await peer.list_runs(since=since) == expected
        assert await _ids(peer, since=datetime.min.replace(tzinfo=UTC)) == "dcba"
        assert await _ids(peer, since=datetime.max.replace(tzinfo=UTC)) == ""

    async def test_a_listing_has_the_last_error_code_and_the_last_usage_given(
        self, repository: Store, peer: Store
    ) -> None:
        await start(repository)
        usage = RunUsage(input_tokens=None, generation_tokens=1 << 40, model_calls=2)
        for seq, (summary, expected) in enumerate(
            [
                (WAITING, (None, None)),
                (Summary("waiting", usage=usage), (None, usage)),
                (Summary("failed", error_code="a\0\ud800"), ("a\0\ud800", usage)),
                (Summary("failed", usage=RunUsage()), (None, RunUsage())),
            ],
            1,
        ):
            assert await repository.append(decision(seq, summary))
            [info] = await peer.list_runs()
            assert (info.error_code, info.usage) == expected

    async def test_bad_filters_are_refused(self, repository: Store) -> None:
        bad: Any
        for bad in ["tenant"], {"tenant": 1}, {"tenant": "\0"}, {"": "a"}:
            for listing in repository.list_runs, repository.pending:
                with refused("invalid_argument"):
                    await listing(labels=bad)
        with refused("limit_exceeded"):
            await repository.list_runs(labels={"tenant": "a" * 201})
        for bad in datetime(2030, 1, 1), 1.8e9, "2030-01-01":
            with refused("invalid_argument"):
                await repository.list_runs(since=bad)
        for bad in {"limit": 0}, {"limit": "1"}, {"after": "run"}:
            with refused("invalid_argument"):
                await repository.pending(**bad)

    async def test_pending_items_are_found_by_label_until_they_are_decided(
        self, repository: Store, peer: Store
    ) -> None:
        await _ask(repository, "a", 1, ACME | {"plan": "gold"})
        await _ask(repository, "b", 1, OTHER)
        await _ask(repository, "c", 2)
        assert await _calls(peer, labels=ACME) == "a0 c0 c1"
        assert await _calls(peer, labels=ACME | {"plan": "gold"}) == "a0"
        assert await repository.append(decision(2, WAITING, run_id="a"))
        assert await _calls(peer, labels=ACME) == "c0 c1"

    @pytest.mark.parametrize("labels", [None, ACME])
    async def test_pages_of_any_size_give_each_pending_item_once(
        self, repository: Store, peer: Store, labels: dict[str, str] | None
    ) -> None:
        for run_id, items in ("d", 3), ("c", 1), ("b", 1), ("a", 2):
            await _ask(repository, run_id, items)
        everything = await peer.pending(labels=labels, limit=1 << 70)
        assert await _calls(peer, labels=labels) == "d0 d1 d2 c0 b0 a0 a1"
        for limit in 1, 2, 4:
            for n, after in enumerate([None, *everything]):
                page = await peer.pending(labels=labels, limit=limit, after=after)
                assert page == everything[n : n + limit]

    @pytest.mark.parametrize("change", ["decided", "ended", "deleted", "replaced"])
    async def test_no_item_is_skipped_when_the_last_of_a_page_has_gone(
        self, repository: Store, peer: Store, change: str
    ) -> None:
        await _ask(repository, "a", 3)
        await _ask(repository, "b", 1)
        *_, last = await peer.pending(limit=2)
        summary = _asking("a", "a2") if change == "decided" else COMPLETED
        assert await repository.append(decision(2, summary, run_id="a"))
        if change in ("deleted", "replaced"):
            await repository.delete("a")
        if change == "replaced":
            await start(repository, new_run("a", at=datetime.now(UTC).timestamp() + 1))
        assert await _calls(peer, after=last) == ("a2 b0" if change == "decided" else "b0")
