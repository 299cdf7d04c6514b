"""All that one caller may see and do. Routes reach the store through this alone.

Two rules keep tenants apart:

- A Run is the caller's to see if it is this Agent's, and has each of the caller's labels. The
  store's index answers that, so no fault in another's Run can show.
- A name that the caller chooses, a session or a key, is stored with a digest of who the caller is.
  So it can neither collide with another's nor be used to probe for one.
"""

import sys
from typing import Any

from purra.agent import Agent
from purra.core.journal.errors import UNREADABLE
from purra.core.machine.state import Tree
from purra.core.machine.submission import Input
from purra.core.values.checks import is_name
from purra.core.values.config import IfBusy, digest
from purra.core.values.errors import PurraError, invalid
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunInfo, SessionMessage, Status
from purra.engine import journals
from purra.operations.pending_items import ItemSelection, pending_page
from purra.repositories import abilities, rules
from purra.run import Run, Session
from purra.web.caller import Caller

# With the caller's digest, it must still fit a store's 200 characters.
LONGEST_SESSION = 160


class Access:
    def __init__(self, agent: Agent[Any], caller: Caller) -> None:
        repository = agent.repository
        assert abilities.has_labels(repository)
        self.agent, self.caller, self.repository = agent, caller, repository
        self._identity = digest([agent.name, caller.name, caller.labels])

    # Names

    def stored_session(self, name: str) -> str:
        if not is_name(name) or len(name) > LONGEST_SESSION:
            raise invalid(f"A session's name has 1 to {LONGEST_SESSION} printable characters.")
        return f"{name}@{self._identity}"

    def own_session(self, stored: str | None) -> str | None:
        """The caller's name for a stored session, or None if that is not the caller's own."""
        name, _, identity = (stored or "").rpartition("@")
        return name if identity == self._identity else None

    def _stored_key(self, key: str | None) -> str | None:
        """The `run_id`, or the message's key, that stands for an idempotency key."""
        return None if key is None else digest([self._identity, key])

    # Reading

    async def check_sees(self, run_id: str) -> None:
        """Raises `unknown_run`, alike for a Run that is missing and for one that is another's."""
        found = await self._list(prefix=run_id, limit=1) if is_name(run_id) else []
        # The index is searched by prefix, so for "order-1" it may give "order-10".
        if not found or not (found[0].run_id == run_id or await self._sees_by_journal(run_id)):
            raise rules.unknown_run(run_id)

    async def load(self, run_id: str) -> Tree:
        """The Run's whole state, of which only the public part may leave."""
        await self.check_sees(run_id)
        return await journals.load(self.repository, run_id)

    async def runs(
        self, *, status: Status | None, session: str | None, limit: int, after: str | None
    ) -> tuple[list[RunInfo], bool]:
        """A page of Runs, newest first, and whether there are more."""
        stored = None if session is None else self.stored_session(session)
        if after is not None:
            await self.check_sees(after)
        page = await self._list(status=status, session=stored, limit=limit + 1, after=after)
        return page[:limit], len(page) > limit

    async def pending(self, *, limit: int, after: str | None) -> tuple[list[Pending], bool]:
        """The items of a page of Runs, oldest first, and whether there are more."""
        if after is not None:
            await self.check_sees(after)
        selection = ItemSelection(agent=self.agent.name, labels=dict(self.caller.labels))
        return await pending_page(self.repository, selection, limit, after)

    async def is_in_session(self, run_id: str, session: str) -> bool:
        stored = self.stored_session(session)
        if not is_name(run_id):
            return False
        found = await self.repository.list_runs(session=stored, prefix=run_id, limit=sys.maxsize)
        return any(it.run_id == run_id for it in found)

    async def messages(self, session: str) -> list[SessionMessage]:
        return await Session(self.repository, self.stored_session(session)).messages()

    # Acting

    async def submit(
        self, message: str, *, session: str | None, if_busy: IfBusy, key: str | None
    ) -> Run[Any]:
        run = await self.submit_as(self._stored_key(key), message, session=session, if_busy=if_busy)
        # `Agent.submit` takes the same id and text for a repeat, whichever session is named.
        if key is not None:
            first = await journals.load_start(self.repository, run.id)
            if self.own_session(first.session) != session:
                raise PurraError("run_conflict", "The key was used in another session.")
        return run

    async def steer(self, run_id: str, message: str, *, key: str | None) -> None:
        key = self._stored_key(key)
        await (await self.open(run_id)).steer(message, key=key, by=self.caller.name)
        # `Run.steer` ignores a repeated key, whatever text comes with it.
        if key is not None:
            first = (await journals.load(self.repository, run_id)).message_keys[key]
            if not first.is_filtered and [it.content for it in first.messages] != [message]:
                raise PurraError("run_conflict", "The key was used for another message.")

    async def submit_as(
        self,
        run_id: str | None,
        message: Input,
        *,
        session: str | None,
        if_busy: IfBusy,
        start: bool = True,
    ) -> Run[Any]:
        """`run_id` must have been made with a digest of who the caller is."""
        options: dict[str, Any] = {
            "run_id": run_id,
            "session": None if session is None else self.stored_session(session),
            "if_busy": if_busy,
            "scope": self.caller.scope,
            "labels": self.caller.labels,
        }
        try:
            return await self.agent.submit(message, **options, start=start)
        except PurraError as error:
            if error.code != "config_mismatch" or run_id is None:
                raise
            # The request is a repeat, and a deploy has come since. Its Run is another's to drive.
            return await self.agent.submit(message, **options, start=False)

    async def open(self, run_id: str) -> Run[Any]:
        """A handle that drives the Run, unless a deploy has left that to another Agent.

        Use `check_may_decide` before you approve, reject or resolve with it.
        """
        await self.check_sees(run_id)
        return await self.open_own(run_id)

    async def open_own(self, run_id: str) -> Run[Any]:
        """As `open`, for a Run that is known to be in one of the caller's own sessions."""
        try:
            return await self.agent.resume(run_id)
        except PurraError as error:
            if error.code != "config_mismatch":
                raise
            return await Run.open(self.repository, run_id)

    async def cancel(self, run: Run[Any]) -> None:
        """To cancel an undo needs `may_decide`, or a customer could keep what it takes back."""
        if not self.caller.may_decide and (await journals.load(self.repository, run.id)).undoing:
            raise PurraError("forbidden", "You may not cancel an undo.")
        await run.cancel(by=self.caller.name)

    def check_may_decide(self) -> None:
        if not self.caller.may_decide:
            raise PurraError("forbidden", "You may not approve, reject or resolve a call.")

    async def _sees_by_journal(self, run_id: str) -> bool:
        try:
            root = (await journals.load_start(self.repository, run_id)).root
        except PurraError as error:
            if error.code not in UNREADABLE:
                raise
            return False
        has_labels = self.caller.labels.items() <= root.request.labels.items()
        return has_labels and root.agent.name == self.agent.name

    async def _list(self, **filters: Any) -> list[RunInfo]:
        return await self.repository.list_runs(
            agent=self.agent.name, labels=self.caller.labels, **filters
        )
