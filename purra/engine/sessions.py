"""Finds a session's Runs: those that have held it, and those that make up its conversation."""

import sys

from purra.core.journal.private_events import RunRewound
from purra.core.machine import lineage, views
from purra.core.machine.state import Tree
from purra.core.values.snapshot import RunInfo, SessionMessage
from purra.engine import journals
from purra.repositories.abilities import has_queues
from purra.repositories.protocol import RunRepository


async def holders(
    repository: RunRepository, session: str, *, limit: int = sys.maxsize, after: str | None = None
) -> list[RunInfo]:
    """The Runs that have held the session, latest first. With no queues, those are all."""
    if has_queues(repository):
        return await repository.list_holders(session, limit=limit, after=after)
    return await repository.list_runs(session=session, limit=limit, after=after)


async def last_holder(
    repository: RunRepository, session: str, *, before: str | None = None
) -> RunInfo | None:
    return next(iter(await holders(repository, session, limit=1, after=before)), None)


async def find_message(repository: RunRepository, session: str, key: str) -> str | None:
    """The Run that has had the message with this key. With no queues, each journal is searched."""
    if await repository.read(key, 0):  # the message began a Run, which has the key as its id
        return key
    if has_queues(repository):
        return await repository.find_message(session, key)
    for info in await holders(repository, session):
        tree = await journals.load_if_present(repository, info.run_id)
        if tree and key in tree.message_keys:
            return tree.id
    return None


async def conversation(
    repository: RunRepository, session: str, *, before: Tree | None = None
) -> list[Tree]:
    """The Runs whose turns are in the conversation, oldest first: now, or when a Run began.

    It is found by going backward, and passing over the Runs that each fork has rewound.
    """
    ids = [info.run_id for info in await holders(repository, session)]
    place = ids.index(before.id) + 1 if before and before.id in ids else 0
    found, rewound = list[Tree](), before.rewound if before else None
    while (place := _past_rewound(ids, place, rewound)) < len(ids):
        tree = await journals.load_if_present(repository, ids[place])
        place, rewound = place + 1, None
        if tree is None or lineage.has_no_turn(tree):
            continue
        # Until a retry is linked, its origin does not know that it has lost its turn.
        is_being_retried = found and found[-1].retry_of == tree.id
        if not (is_being_retried or (place < len(ids) and _came_too_late(tree, ids[place]))):
            found.append(tree)
            rewound = tree.rewound
    return found[::-1]


def _came_too_late(tree: Tree, previous_id: str) -> bool:
    """An unlinked retry or fork will be refused if it follows another Run than it was made to."""
    expected = tree.retry_of or (tree.rewound and tree.rewound.session_last)
    return lineage.must_link(tree) and previous_id != expected


def _past_rewound(ids: list[str], place: int, fork: RunRewound | None) -> int:
    """The place, at or after this one, of the first Run that the fork has left in the session."""
    if fork is None:
        return place
    if fork.branched_from is not None or not fork.abandoned:
        return len(ids)
    abandoned = set(fork.abandoned)
    return max((it + 1 for it in range(place, len(ids)) if ids[it] in abandoned), default=place)


def messages_of(trees: list[Tree], first_fork: RunRewound | None) -> list[SessionMessage]:
    """The messages of a `conversation`, private answers too, after any that it branched from."""
    inherited = first_fork.branched_from or () if first_fork else ()
    return [*inherited, *(it for tree in trees for it in views.session_messages(tree))]
