"""Loading the messages that a Run inherits from its session."""

import sys

from purra.context.ledger import Ledger
from purra.core.journal import segments
from purra.core.machine import sessions
from purra.core.machine.state import History, Tree
from purra.core.values import prompts, tokens
from purra.core.values.errors import PurraError
from purra.core.values.messages import Message
from purra.engine import store
from purra.repositories.protocol import RunRepository


async def load(repository: RunRepository, run_id: str) -> History:
    transcripts = await repository.history(run_id)
    if transcripts[:1] == [b""]:
        return await _rebuild(repository, await store.load_start(repository, run_id))
    return History(sessions.join(segments.read_transcripts(run_id, transcripts)))


async def _rebuild(repository: RunRepository, tree: Tree) -> History:
    """Go back to the journals, since the last compaction holds the words of a deleted Run."""
    agent = tree.root.agent
    size = (agent.model.context_window or 0) // 2
    turns: list[list[Message]] = []
    earlier = await repository.list_runs(session=tree.session, after=tree.id, limit=sys.maxsize)
    for info in reversed(earlier):
        try:
            past = await store.load(repository, info.run_id)
        except PurraError as error:
            if error.code != "unknown_run":  # or else it too has just been deleted
                raise
            continue
        turns.append(sessions.transcript(past, past.root.messages))
        if past.root.window.inherited is None:  # so much is known to fit, even with no window
            size = max(size, past.root.window.tokens)
    cut, room = len(turns), size
    while cut and (room := room - tokens.of_messages(turns[cut - 1])) >= 0:
        cut -= 1
    messages = sessions.join(turns[cut:])
    if cut:
        # No model is asked for a new summary: a long session's could exceed any Run's budget.
        ledger = Ledger()
        harmless = {tool.name for tool in agent.tools if tool.policy in ("read", "input")}
        ledger.note(sessions.join(turns[:cut]), harmless.__contains__)
        ledger.shrink(size // 5)
        messages.insert(0, ledger.under(prompts.TURNS_LEFT_OUT))
    return History(messages, rebuilt=True)
