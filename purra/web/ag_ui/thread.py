"""A caller's session, read and written as a thread."""

from contextlib import aclosing

from purra.core.values.errors import invalid
from purra.core.values.messages import Message
from purra.engine import sessions
from purra.run import Run
from purra.web.access import Access
from purra.web.ag_ui import contents, ids
from purra.web.ag_ui.protocol import ThreadMessage
from purra.web.ag_ui.turns import Turn

_MOST_NEW_MESSAGES = 100


class Thread:
    """It reaches only the Runs of one stored session, whose name is the caller's alone."""

    def __init__(self, access: Access, name: str) -> None:
        self.access, self.name, self.session = access, name, access.stored_session(name)
        self.repository = access.repository

    # Reading

    async def latest_runs(self, count: int) -> list[str]:
        """The ids of the last Runs to hold the session, the latest first."""
        infos = await sessions.holders(self.repository, self.session, limit=count)
        return [it.run_id for it in infos]

    async def read(self, run_id: str) -> Turn:
        turn, run = Turn(run_id, self.session), await Run.open(self.repository, run_id)
        async with aclosing(run.events(private=True, follow=False)) as events:
            async for event in events:
                turn.apply(event)
        return turn

    async def messages_up_to(self, turn: Turn | None) -> list[ThreadMessage]:
        """The whole thread, as far as this turn has been read. It reads every journal."""
        if turn is None:
            return []
        messages: list[ThreadMessage] = []
        for tree in await sessions.conversation(self.repository, self.session):
            if tree.id == turn.run_id:
                return messages + turn.messages()
            messages += (await self.read(tree.id)).messages()
        return messages

    # The client's messages

    async def find_new(self, messages: list[ThreadMessage]) -> list[ThreadMessage]:
        """The user's messages after the last that is a reply, or that the store has had.

        An unknown message before that is of a past that was deleted, or that never was.
        """
        new: list[ThreadMessage] = []
        for message in reversed(messages):
            if message.role in ("assistant", "tool"):
                break
            if message.role != "user":
                continue
            if await self._has_had(message.id):
                break
            if len(new) == _MOST_NEW_MESSAGES:
                raise invalid(f"A request may have {_MOST_NEW_MESSAGES} new messages.")
            new.append(message)
        return new[::-1]

    async def add(self, messages: list[ThreadMessage]) -> None:
        """Only the last starts the Run, so that its first model call has them all."""
        for message in messages:
            if not message.id or not (key := ids.message_key(self.session, message.id)):
                raise invalid(
                    f"A message's id has 1 to {ids.LONGEST_MESSAGE_ID} letters, digits, hyphens "
                    "and underscores. Each byte of another character counts as three."
                )
            said = [Message("user", contents.from_client(message.content))]
            await self.access.submit_as(
                key, said, session=self.name, if_busy="steer", start=message is messages[-1]
            )

    async def _has_had(self, message_id: str) -> bool:
        if ids.is_ours(message_id):
            return True
        key = ids.message_key(self.session, message_id)
        return bool(key and await sessions.find_message(self.repository, self.session, key))
