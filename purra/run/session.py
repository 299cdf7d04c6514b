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
    """A handle on the Runs that share a `session`. It needs no agent code."""

    def __init__(self, repository: RunRepository, session_id: str) -> None:
        check_name("session_id", session_id)
        if not hasattr(repository, "list_runs"):
            raise invalid(
                f"Session takes a repository, such as agent.repository, not {repository!r}."
            )
        self._repository, self.id = repository, session_id

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    async def messages(self, private: bool = False) -> list[SessionMessage]:
        """The users' messages and the answers, in order, with those of queued Runs last.

        The answers of an Agent whose `response_presentation` is "none" need `private=True`.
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
        """Erase all of its Runs, or none if one has not ended or has an uncertain write.

        The newest go first, so if this is interrupted, what is left is still a conversation.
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
