"""How SQLite and PostgreSQL find a page of Runs when several indexes could serve its filters.

A walk goes along one index, in the order of the Runs' numbers, and checks the other filters Run by
Run. The best index is the one that skips the most Runs. That may change along the way: a label can
be on every recent Run, and on no older one. So the choice is made again for each stretch.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

# SQL conditions to join with AND, each with the values of its parameters, which are written as `?`.
Terms = dict[str, tuple[object, ...]]

ID_RANGE = "run_id >= ? AND run_id < ?"
# How many Runs of an index the first stretch has. Each later one is `_GROWTH` times as long.
_FIRST_STRETCH = 256
_GROWTH = 4
# The matches of a prefix are read in no order, so each counts as this many Runs of a walk.
_SORT_COST = 16


class Index(Struct, frozen=True):
    """The filters that one index answers: the values of some columns, and at most one label."""

    equal: dict[str, str] = {}
    label: tuple[str, str] | None = None

    def rest(
        self, equal: Mapping[str, str], labels: Mapping[str, str]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """The columns and the labels that are left to check."""
        return (
            {name: value for name, value in equal.items() if name not in self.equal},
            dict(label for label in labels.items() if label != self.label),
        )


class Span(Struct, frozen=True, kw_only=True):
    """The Runs whose numbers are above `low` and below `high`, and the order to take them in."""

    low: int | None = None
    high: int | None = None
    newest_first: bool = True

    def split(self, edge: int) -> tuple["Span", "Span"]:
        """The part that ends with the Run numbered `edge`, and the part beyond it."""
        if self.newest_first:
            return replace(self, low=edge - 1), replace(self, high=edge)
        return replace(self, high=edge + 1), replace(self, low=edge)


class Walk(Protocol):
    """A store's queries along one index."""

    async def edge(self, span: Span, count: int) -> int | None:
        """The number at which the index has given `count` Runs, or None if it has fewer.

        An estimate will do, since it affects only what a page costs.
        """
        ...

    async def fetch(self, span: Span, limit: int) -> list[Any]:
        """The rows of the first Runs that match every filter."""
        ...


class Prefix(Struct, frozen=True):
    """The index on ids. It must sort all its matches, so it is used only if they are few."""

    has_more_than: Callable[[int], Awaitable[bool]]
    walk: Walk


def indexes(equal: Mapping[str, str], labels: Mapping[str, str]) -> list[Index]:
    """Those that could serve a listing, with the likeliest to be short first."""
    status = {"status": equal["status"]} if "status" in equal else {}
    found = [Index({"session": equal["session"]})] if "session" in equal else []
    found += [Index(status, label) for label in labels.items()]
    if "agent" in equal:
        found.append(Index({"agent": equal["agent"]} | status))
    elif status and not labels:
        found.append(Index(status))
    return found or [Index()]


async def page(
    walks: Sequence[Walk], span: Span, limit: int, prefix: Prefix | None = None
) -> list[Any]:
    """Up to `limit` rows. Each of the `walks` would give the same ones, at its own cost."""
    if len(walks) == 1 and not prefix:
        return await walks[0].fetch(span, limit)
    rows: list[Any] = []
    stretch = _FIRST_STRETCH
    while len(rows) < limit:
        if prefix and not await prefix.has_more_than(max(_FIRST_STRETCH, stretch // _SORT_COST)):
            walk, edge = prefix.walk, None
        else:
            walk, edge = await _sparsest(walks, span, stretch)
        if edge is None:
            return rows + await walk.fetch(span, limit - len(rows))
        near, span = span.split(edge)
        rows += await walk.fetch(near, limit - len(rows))
        stretch *= _GROWTH
    return rows


async def _sparsest(walks: Sequence[Walk], span: Span, count: int) -> tuple[Walk, int | None]:
    """The walk whose next `count` Runs reach furthest, and its edge."""
    edges = []
    for walk in walks:
        if (edge := await walk.edge(span, count)) is None:
            return walk, None
        edges.append(edge)
    furthest = min(edges) if span.newest_first else max(edges)
    return walks[edges.index(furthest)], furthest


def equal_terms(values: dict[str, str], prefix: str = "") -> Terms:
    return {f"{prefix}{name} = ?": (value,) for name, value in values.items()}
