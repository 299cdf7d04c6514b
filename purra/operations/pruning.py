"""Prunes a store, as an operator asks for it."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from purra.core.values.errors import PurraError, invalid
from purra.operations.labels import read_labels
from purra.operations.times import read_past_time
from purra.repositories.abilities import supports_pruning
from purra.repositories.protocol import RunRepository


async def prune(
    repository: RunRepository,
    *,
    older_than: str,
    labels: Sequence[str],
    dry_run: bool,
    on_progress: Callable[[int], None],
) -> int:
    """The number of Runs that are deleted, or would be. `older_than` is a duration or a time."""
    if re.fullmatch(r"[0-9.]+m", older_than.strip()):  # a mistake here would erase nearly all
        raise invalid(
            f"--older-than {older_than!r:.80} could mean minutes or months. "
            "Write minutes as min, such as 30min, and months in days, such as 180d."
        )
    moment, wanted = read_past_time("--older-than", older_than), read_labels("--label", labels)
    if not supports_pruning(repository):
        raise PurraError("capability_missing", "The repository cannot prune. Delete Runs by id.")
    return await repository.prune(
        older_than_s=max(0.0, (datetime.now(UTC) - moment).total_seconds()),
        labels=wanted or None,
        dry_run=dry_run,
        on_progress=on_progress,
    )
