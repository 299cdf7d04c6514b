"""The optional interface of a store that finds Runs by their labels."""

from collections.abc import Mapping
from datetime import datetime
from typing import Protocol

from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunInfo, Status


class SupportsLabels(Protocol):
    """The optional interface of a repository that stores labels, and can filter by them.

    Its listings include each Run's `labels`, and the `error_code` and `usage` of its summaries.
    `purra.testing.LabelConformance` tests an implementation.
    """

    @property
    def supports_labels(self) -> bool:
        """Always True. Purra checks it to detect this interface."""
        ...

    async def list_runs(
        self,
        *,
        status: Status | None = None,
        agent: str | None = None,
        session: str | None = None,
        prefix: str | None = None,
        limit: int = 100,
        after: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
    ) -> list[RunInfo]:
        """Like `RunRepository.list_runs`, with two more filters.

        A Run must have all of the `labels`, and have been created at `since` or later.
        """
        ...

    async def pending(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        after: Pending | None = None,
    ) -> list[Pending]:
        """Return up to `limit` pending items of the Runs with these `labels`, oldest Run first.

        For the next page, pass the last item as `after`. If that item has since been decided or
        deleted, some items may be repeated, but none is skipped.
        """
        ...
