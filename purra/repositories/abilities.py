"""Tells which of the optional protocols a repository has.

Each has a flag that must be True itself. A proxy that forwards any name seems to have every method,
and a wrapper or a subclass may need to switch off an ability of the store beneath it.
"""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol, TypeGuard

from purra.core.journal.private_events import RunRequest
from purra.core.values.errors import PurraError
from purra.repositories.deletions import MarksDeletions, postponing
from purra.repositories.labels import SupportsLabels
from purra.repositories.protocol import RunRepository
from purra.repositories.pruning import SupportsPruning
from purra.repositories.queues import SupportsQueues
from purra.repositories.quotas import SupportsQuotas
from purra.repositories.timers import SupportsTimers


class _WithTimers(RunRepository, SupportsTimers, Protocol): ...


class _WithQueues(RunRepository, SupportsQueues, Protocol): ...


class _WithQuotas(RunRepository, SupportsQuotas, Protocol): ...


class _WithLabels(SupportsLabels, RunRepository, Protocol): ...


class _WithPruning(RunRepository, SupportsPruning, Protocol): ...


class _WithMarks(RunRepository, MarksDeletions, Protocol): ...


def has_timers(repository: RunRepository) -> TypeGuard[_WithTimers]:
    return _has(repository, "supports_timers")


def has_queues(repository: RunRepository) -> TypeGuard[_WithQueues]:
    return _has(repository, "supports_queues")


def has_quotas(repository: RunRepository) -> TypeGuard[_WithQuotas]:
    return _has(repository, "supports_quotas")


def has_labels(repository: RunRepository) -> TypeGuard[_WithLabels]:
    return _has(repository, "supports_labels")


def supports_pruning(repository: RunRepository) -> TypeGuard[_WithPruning]:
    return _has(repository, "supports_pruning")


def marks_deletions(repository: RunRepository) -> TypeGuard[_WithMarks]:
    return _has(repository, "_keeps_marks")


def deleting_many(repository: RunRepository) -> AbstractAsyncContextManager[None]:
    """A block whose deletes share one rebuild of the store's file, as it is left."""
    return postponing(repository._scrub) if marks_deletions(repository) else nullcontext()


def check_can_keep(repository: RunRepository, request: RunRequest, *, queues: bool) -> None:
    """Raise `capability_missing` if it would drop something that this Run needs."""
    needs = {"labels": request.labels, "priorities": request.priority, "queues": queues}
    for ability, is_needed in needs.items():
        if is_needed and not _has(repository, f"supports_{ability}"):
            raise missing(ability)


def missing(ability: str) -> PurraError:
    return PurraError(
        "capability_missing",
        f"The repository has no {ability}, which the Run needs. Use one of Purra's own, or give it "
        f"Supports{ability.title()}.",
    )


def _has(repository: RunRepository, flag: str) -> bool:
    return getattr(repository, flag, False) is True
