"""Checks that what was recorded of a tool call could still happen under today's Agent.

No tool is called, so its outcome is taken from the recording. But the Agent's limits, its model's
abilities and the tool's options had a part in that outcome, and those may have changed.
"""

import re

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine.state import Call, RunState
from purra.core.values import tool_results
from purra.core.values.config import AgentSpec
from purra.core.values.messages import Content, parts_of
from purra.engine.activities.write_performer import is_repeatable
from purra.testing.playback.actions import call_place
from purra.testing.playback.comparison import diverged
from purra.tools.base import Tool

_NOTES_OF_LEFT_OUT = {
    "images": re.compile(r"\[an image, left out: .*\]"),
    "files": re.compile(r"\[(a|the) file.*, left out: .*\]"),
}
_REPEATS = "is in doubt, and runs again"
_RECONCILES = "is in doubt, and is put to its reconcile"
_WAITS = "is in doubt, and waits for the host"


def fitted(run: RunState, call: Call, content: Content, former: AgentSpec) -> Content:
    """The result as today's Agent would take it. What the `former` one left out is not stored."""
    agent = run.agent
    was, now = former.limits.tool_result_bytes, agent.limits.tool_result_bytes
    if now > was and tool_results.was_cut(content):
        old, new = f"has its result cut at {was} bytes", f"has tool_result_bytes={now}"
        raise diverged(run, call_place(call), old, new)
    texts = [it for it in parts_of(content) if isinstance(it, str)]
    for ability, note in _NOTES_OF_LEFT_OUT.items():
        is_new = getattr(agent.model, ability) and not getattr(former.model, ability)
        if is_new and (found := next(filter(note.fullmatch, texts), None)):
            raise diverged(run, call_place(call), f"gives: {found}", f"gives its {ability} too")
    is_stricter = agent.model.images < former.model.images or agent.model.files < former.model.files
    if now < was or is_stricter:
        # A workflow's result is JSON already, and must not be quoted again.
        return tool_results.to_content(content, replace(agent, is_workflow=False))
    return content


def check_doubt_ends_alike(run: RunState, call: Call, tool: Tool, event: Payload) -> None:
    """`event` was recorded while this write was being checked."""
    repeats = is_repeatable(tool, run, call)
    match event:
        case private.ToolCleared(may_have_happened=True):
            was = _REPEATS
        case private.ToolCleared() | private.ToolResult():
            was = _RECONCILES
        case public.ToolUncertain():  # the journal does not say whether a reconcile was asked first
            was = _RECONCILES if tool._reconcile and not repeats else _WAITS
        case _:
            return
    now = _REPEATS if repeats else _RECONCILES if tool._reconcile else _WAITS
    if was != now:
        raise diverged(run, call_place(call), was, now)


def check_arguments_are_still_refused(
    run: RunState, former: AgentSpec, reply: private.ModelCompleted
) -> None:
    """Arguments that were past a limit are not stored, and so cannot be checked again."""
    was, now = former.limits, run.agent.limits
    for call in reply.calls:
        code, text = call.fault or ("", "")
        for limit in "arguments_bytes", "json_depth":
            is_raised = getattr(now, limit) > getattr(was, limit)
            if code == "limit_exceeded" and call.arguments == "{}" and limit in text and is_raised:
                place = f"tool call {call.call_id}, {call.tool}"
                raise diverged(run, place, f"fails: {text}", f"has {limit}={getattr(now, limit)}")
