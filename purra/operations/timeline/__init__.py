"""A Run's journal, as a timeline for a person: each step, with its time, tokens and cost."""

from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from purra.core.journal import public_events as public
from purra.core.journal.errors import damaged_by
from purra.operations import call_texts
from purra.operations.following import own_payload
from purra.operations.timeline.builder import TimelineBuilder
from purra.operations.timeline.rows import Entry
from purra.operations.timeline.workflow import WorkflowBuilder
from purra.run import Run

__all__ = ["Entry", "read_timeline"]


async def read_timeline(run: Run[Any], *, last_seq: int, private: bool = False) -> list[Entry]:
    """The steps up to `last_seq`. Tool results and private answers need `private`."""
    async with aclosing(run._root.batches(0, True, False)) as commits:
        first = await anext(commits)
    is_undo = any(event.kind == "run.undoing" for event in first)
    calls = call_texts.of_inherited(first)
    is_workflow = any(
        it.kind == "run.configured" and it.payload.agents[0].is_workflow for it in first
    )
    is_child = run.id != run._root.id
    if is_undo or is_workflow:
        calls |= call_texts.of_undos(await run._root.load())
    if is_child:  # its id ends with that of its call
        is_undo |= call_texts.is_of_flow_undo(run.id.rpartition(".")[2])
    has_function = is_workflow and not (is_child or is_undo)
    root = (WorkflowBuilder if has_function else TimelineBuilder)(private, is_undo, calls)
    builders = {run.id: root}
    async with aclosing(run.events(private=True, follow=False)) as events:
        async for event in events:
            if event.seq > last_seq:
                break
            payload = own_payload(event)
            try:
                builder = builders[event.child_run_id or run.id]
                if isinstance(payload, public.ChildStarted):
                    builders[payload.child_run_id] = builder.branch(event, payload)
                builder.add(replace(event, payload=payload))
            # An unknown call, a result that is not JSON, or too deep an answer.
            except (KeyError, ValueError, RecursionError) as error:
                raise damaged_by(run.id, error) from error
    return root.entries
