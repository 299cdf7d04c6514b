"""`Session`: a conversation as a chat page shows it."""

import sys

from purra.core.machine import views
from purra.core.values.checks import check_name
from purra.core.values.errors import PurraError, invalid
from purra.core.values.snapshot import SessionMessage
from purra.engine import journals, sessions
from purra.repositories import rules
from purra.repositories.abilities import deleting_many, has_queues
from purra.repositories.protocol import RunRepository


class Session:
    """Reads or deletes a conversation: the Runs that were submitted with the same `session`.

    `session_id` is that name, and is kept as `id`. No Agent is needed. See `docs/conversations.md`.
    """

    def __init__(self, repository: RunRepository, session_id: str) -> None:
        check_name("session_id", session_id)
        if not hasattr(repository, "list_runs"):
            raise invalid(
                f"Session takes a repository, such as agent.repository, not {repository!r}."
            )
        self._repository, self.id = repository, session_id

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    async def messages(self, *, private: bool = False) -> list[SessionMessage]:
        """Return the chat history: the users' messages and the answers, with queued messages last.

        Tool calls are left out. If the Agent's `response_presentation` is "none", the answers are
        included only with `private=True`.
        """
        repository = self._repository
        # Listed first, so that one which begins meanwhile is found among the others.
        queued = await repository.list_queued(self.id) if has_queues(repository) else []
        trees = await sessions.conversation(repository, self.id)
        begun = {tree.id for tree in trees}
        for run_id in (info.run_id for info in queued if info.run_id not in begun):
            if tree := await journals.load_if_present(repository, run_id):
                trees.append(tree)
        if not trees:
            return []
        messages = sessions.messages_of(trees, trees[0].rewound)
        may_show_answers = private or trees[0].root.agent.presentation != "none"
        return [it for it in messages if may_show_answers or it.role == "user"]

    async def delete(self) -> None:
        """Delete all of the session's Runs.

        Raises `run_active` if one has not ended, or `outcome_uncertain` if one has an uncertain
        write, and then deletes nothing. The newest Run is deleted first, so an interrupted call
        leaves a valid conversation, and can be repeated.
        """
        repository = self._repository
        infos = await repository.list_runs(session=self.id, limit=sys.maxsize)
        for info in infos:
            if tree := await journals.load_if_present(repository, info.run_id):
                summary = views.summary(tree)
                rules.check_deletable(tree.id, status=summary.status, pending=summary.pending)
        async with deleting_many(repository):
            for info in infos:
                try:
                    await repository.delete(info.run_id)
                except PurraError as error:
                    if error.code != "unknown_run":  # which means that another has just deleted it
                        raise
