"""Remembers the Runs that pages are open on, so that an update reads only the new events."""

import asyncio
from collections.abc import AsyncGenerator
from datetime import UTC, datetime
from typing import Any, cast

from starlette.requests import Request

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.errors import UNREADABLE
from purra.core.journal.events import Event, make
from purra.core.journal.public_events import Payload
from purra.core.machine import views
from purra.core.machine.apply import apply
from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine import journals
from purra.inspector.bars import Row
from purra.inspector.blocks import Blocks
from purra.inspector.recent import remember
from purra.operations.run_summary import RunSummary
from purra.operations.uncertainty import why_uncertain
from purra.repositories.protocol import RunRepository
from purra.run import Run
from purra.run.root import RootHandle

_MOST_RUNS = 256
# These change only the text of a conversation, so nothing else is worked out again for them.
_FRAGMENTS = frozenset(
    {public.OutputDelta, public.PlanningDelta, public.ToolProgress}
    | {private.Reasoning, private.ModelProgress, private.RunHeartbeat}
)


class OpenRun(RootHandle):
    """A handle that reads from memory, as of its last `catch_up`. Its events lack the fragments.

    After a journal turns out to be damaged or too new, it has the part that could be read.
    """

    def __init__(self, repository: RunRepository, run_id: str) -> None:
        super().__init__(repository, run_id)
        self.tree = Tree(run_id)
        self.problem: PurraError | None = None
        self.lock = asyncio.Lock()
        # Caches, keyed by the id of the root or of a child. Each new event clears the last two.
        self.blocks: dict[str, Blocks] = {}
        self.summaries: dict[str, RunSummary] = {}
        self.timelines: dict[str, list[Row]] = {}
        self._commits: list[list[Event]] = []
        self._uncertainties: tuple[str, dict[str, str]] = "", {}  # and the `version` they are of

    def run(self, run_id: str) -> Run[Any]:
        """The root, or one of its descendants."""
        return Run(self, None if run_id == self.id else run_id)

    @property
    def version(self) -> str:
        """It changes with each event but a fragment, and if another Run takes this one's id."""
        return f"{self.tree.created_at}-{self._commits[-1][-1].seq if self._commits else 0}"

    async def why_uncertain(self) -> dict[str, str]:
        """For each uncertain write, by its call's id. Finding out folds the journal again."""
        if self._uncertainties[0] != (version := self.version):
            snapshot = views.snapshot(self.tree, self.tree.root, None)
            self._uncertainties = version, await why_uncertain(self.run(self.id), snapshot)
        return self._uncertainties[1]

    async def load(self) -> Tree:
        if self.problem:
            raise self.problem.with_traceback(None)
        return self.tree

    async def batches(
        self, after: int, private: bool, follow: bool
    ) -> AsyncGenerator[list[Event], None]:
        assert private and not after and not follow
        for commit in self._commits:
            yield commit

    async def catch_up(self) -> None:
        """Raises `unknown_run` if it has been deleted."""
        try:
            head = await self.repository.head(self.id)
            while self.tree.seq < head.seq:
                fold(
                    self.tree,
                    await journals.read(self.repository, self.id, self.tree.seq),
                    self._apply,
                )
        except PurraError as error:
            if error.code not in UNREADABLE:
                raise
            self.problem = error

    def _apply(self, tree: Tree, stored: Payload) -> None:
        apply(tree, stored)
        for it in stored.events if type(stored) is private.RunInherited else [stored]:
            self._add_to_conversation(it)
        if type(private.own_event(stored)) not in _FRAGMENTS:
            at = datetime.fromtimestamp(tree.now, UTC)
            if not self._commits or self._commits[-1][0].at != at:
                self._commits.append([])
            self._commits[-1].append(make(self.id, tree.seq, at, stored))
            self.summaries, self.timelines = {}, {}

    def _add_to_conversation(self, stored: Payload) -> None:
        if self.id not in self.tree.runs:  # these events come before its input
            return
        run, event = self.tree.unwrap(stored)
        if run.id not in self.blocks:
            self.blocks[run.id] = Blocks(is_workflow=run.agent.is_workflow)
        self.blocks[run.id].add(event, self.tree.seq)


class OpenRuns:
    def __init__(self, repository: RunRepository) -> None:
        self._repository = repository
        self._by_id: dict[str, OpenRun] = {}

    def holding(self, run_id: str) -> str | None:
        """The id of the open root whose tree has this Run, if there is one."""
        roots = (self._by_id.get(it) for it in (run_id, run_id.rpartition(".")[0]))
        return next((it.id for it in roots if it and run_id in it.tree.runs), None)

    async def get(self, root_id: str, *, afresh: bool = False) -> OpenRun:
        """The Run as it is now. Raises `unknown_run`.

        Deleting another Run can erase text from this one's old events, which only `afresh` sees.
        """
        known = self._by_id.get(root_id)
        if known is None or afresh or not await _can_catch_up(known):
            known = OpenRun(self._repository, root_id)
        remember(self._by_id, root_id, known, most=_MOST_RUNS)
        async with known.lock:
            if not known.problem:
                await known.catch_up()
        return known


async def _can_catch_up(known: OpenRun) -> bool:
    """False if the Run has been deleted, even if another has taken its id."""
    async with known.lock:
        if known.problem or not known.tree.seq:
            return False
        return await journals.is_start_of_journal(known.repository, known.tree)


def open_runs(request: Request) -> OpenRuns:
    return cast(OpenRuns, request.app.state.open_runs)
