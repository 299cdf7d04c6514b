"""Loads the messages that a Run inherits from its session."""

import sys

from purra.core.journal import segments
from purra.core.machine.agent_loop import sessions
from purra.core.machine.agent_loop.state import LoopState
from purra.core.machine.state import History, Tree
from purra.core.machine.undo.program import session_note
from purra.core.values import prompts, tokens
from purra.core.values.messages import Message
from purra.core.values.write_list import WriteList
from purra.engine import journals
from purra.engine.sessions import conversation
from purra.process import clock
from purra.repositories.abilities import marks_deletions
from purra.repositories.protocol import RunRepository


async def load(repository: RunRepository, run_id: str) -> History:
    if not (transcripts := await repository.history(run_id)):
        return History()
    if transcripts[0] == b"":
        return await _rebuild(repository, await journals.load_start(repository, run_id))
    messages = sessions.join(segments.read_transcripts(run_id, transcripts))
    return History(messages, transcripts=len(transcripts), read_at=clock.now())


async def at_start_of(repository: RunRepository, tree: Tree) -> list[Message]:
    """The history that an ended Run began with, less any Run that has since been deleted."""
    if tree.session is None:
        return []
    if tree.rewound is None:
        return (await load(repository, tree.id)).messages
    rebuilt = await without_deleted(repository, tree)
    return rebuilt.messages if rebuilt else list(tree.rewound.history)


async def without_deleted(repository: RunRepository, fork: Tree) -> History | None:
    """The history to use in place of a fork's own copy, if that may quote a deleted Run."""
    is_branch = fork.rewound is not None and fork.rewound.branched_from is not None
    if is_branch or fork.session is None or not marks_deletions(repository):
        return None
    if not await repository._follows_deleted(fork.id):
        return None
    return History((await _rebuild(repository, fork)).messages, rebuilt=True, replace_copy=True)


async def _rebuild(repository: RunRepository, tree: Tree) -> History:
    """Rebuild the history from the journals, as the last compaction or fork has a deleted Run."""
    agent = tree.root.agent
    window, compacted_to = agent.model.context_window, list[int]()
    transcripts: list[list[Message]] = []
    for past in await conversation(repository, tree.session or "", before=tree):
        if past.rewound and past.rewound.branched_from is not None:
            transcripts.append(list(past.rewound.history))
        else:
            transcripts += await _notes_kept_by(repository, past)
        loop = past.root.program
        if not isinstance(loop, LoopState):
            transcripts.append(loop.transcript(past)[0])
            continue
        transcripts.append(sessions.transcript(past, loop, loop.messages))
        if loop.window.was_compacted:
            compacted_to.append(loop.window.tokens)
    transcripts += await _notes_kept_by(repository, tree)
    if compacted_to:  # so that much is known to fit
        size = max((window or 0) // 2, *compacted_to)
    else:
        size = window * 3 // 4 if window else sys.maxsize
    cut, room = len(transcripts), size
    while cut and (room := room - tokens.of_messages(transcripts[cut - 1])) >= 0:
        cut -= 1
    messages = sessions.join(transcripts[cut:])
    if cut:
        # No model is asked for a new summary: a long session's could exceed any Run's budget.
        write_list = WriteList()
        write_list.note(sessions.join(transcripts[:cut]), agent)
        write_list.shrink(size // 5)
        messages.insert(0, write_list.as_message(prompts.TURNS_LEFT_OUT))
    return History(messages, rebuilt=True)


async def _notes_kept_by(repository: RunRepository, tree: Tree) -> list[list[Message]]:
    """For a fork, the turns of the undos that it rewound past, unless those have been deleted."""
    run_ids = tree.rewound.noted_undos if tree.rewound else ()
    undos = [await journals.load_if_present(repository, it) for it in run_ids]
    return [note for undo in undos if undo and (note := session_note(undo))]
