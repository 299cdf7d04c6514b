"""The conversation of a Run or of a session, as `conversation.html` draws it."""

from dataclasses import dataclass
from typing import Any, cast

from starlette.requests import Request

from purra.core.machine import views
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunInfo, RunSnapshot
from purra.engine import sessions
from purra.inspector.blocks import Block
from purra.inspector.open_runs import OpenRun, open_runs
from purra.inspector.recent import remember
from purra.inspector.rendering import is_update
from purra.repositories.abilities import has_queues
from purra.repositories.protocol import RunRepository

BLOCKS_ON_A_PAGE = 1000
MOST_TURNS = 30
# A group is sent to the browser again whenever one of its blocks changes.
_BLOCKS_IN_A_GROUP = 40
_MOST_SESSIONS = 32


@dataclass(frozen=True)
class Group:
    """Some blocks, from the one numbered `start` on."""

    start: int
    blocks: list[Block]
    version: str


@dataclass(frozen=True)
class Turn:
    """One Run's part of a conversation."""

    opened: OpenRun
    run_id: str

    @property
    def tree(self) -> Tree:
        return self.opened.tree

    @property
    def snapshot(self) -> RunSnapshot[Any]:
        return views.snapshot(self.tree, self.tree.runs[self.run_id], None)

    @property
    def is_working(self) -> bool:
        snapshot = self.snapshot
        return snapshot.status == "running" and not (snapshot.wake_at or snapshot.blocked)

    @property
    def size(self) -> int:
        return len(self.opened.blocks[self.run_id].all)

    @property
    def is_long(self) -> bool:
        return self.size > BLOCKS_ON_A_PAGE

    @property
    def key(self) -> str:
        """It tells this Run from others in the ids of a page, where its own id may not fit."""
        call_id = self.tree.runs[self.run_id].call_id or ""
        return f"{self.tree.created_at * 1e6:.0f}{call_id}"

    def groups(self, page: int = 1) -> list[Group]:
        blocks, groups = self.opened.blocks[self.run_id], []
        first = (page - 1) * BLOCKS_ON_A_PAGE
        for start in range(first, min(self.size, first + BLOCKS_ON_A_PAGE), _BLOCKS_IN_A_GROUP):
            some = blocks.all[start : start + _BLOCKS_IN_A_GROUP]
            version = max(blocks.common_version, *(it.version for it in some))
            groups.append(Group(start, some, str(version)))
        return groups


class Sessions:
    """Remembers which Runs make up each session, since finding out folds all of them."""

    def __init__(self, repository: RunRepository) -> None:
        self._repository = repository
        self._known: dict[str, tuple[object, list[str]]] = {}

    async def run_ids(self, name: str) -> list[str]:
        """Oldest first, with the queued Runs last."""
        repository = self._repository
        queued = await repository.list_queued(name) if has_queues(repository) else []
        outline = _outline(await sessions.holders(repository, name, limit=MOST_TURNS))
        was, ids = self._known.get(name, (None, []))
        if was != outline:
            ids = [tree.id for tree in await sessions.conversation(repository, name)]
        remember(self._known, name, (outline, ids), most=_MOST_SESSIONS)
        return list(dict.fromkeys([*ids, *(info.run_id for info in queued)]))


def _outline(infos: list[RunInfo]) -> object:
    return [(it.run_id, it.created_at, it.status) for it in infos]


async def of_session(request: Request, name: str) -> list[Turn]:
    """The session's last `MOST_TURNS` turns, oldest first."""
    turns = []
    ids = await cast(Sessions, request.app.state.sessions).run_ids(name)
    for run_id in ids[-MOST_TURNS:]:
        try:
            opened = await open_runs(request).get(run_id, afresh=not is_update(request))
        except PurraError as error:
            if error.code != "unknown_run":  # which means that it has just been deleted
                raise
            continue
        await opened.load()  # which raises if it is unreadable
        turns.append(Turn(opened, run_id))
    return turns
