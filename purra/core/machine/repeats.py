"""Calls that get an earlier call's result: by a `dedupe` key, or from before a fork."""

from msgspec.structs import replace

from purra.core.journal.private_events import PastWrite
from purra.core.journal.public_events import Payload
from purra.core.machine.state import Call, Tree
from purra.core.values import jsontext
from purra.core.values.config import digest

# Decisions


def earlier_result(tree: Tree, call: Call) -> list[Payload] | None:
    """The events that settle a repeat, or [] if it must wait for the first. None if it is new."""
    key = call.request.key
    if tree.past_writes and (write := _repeated_write(tree, call)):
        return call.success_events(write.content)
    if key is None:
        return None
    first = next(it for it in tree.calls_by_key[call.tool_name, key] if not it.has_failed)
    if first is call:
        return None
    is_settled = first.phase == "settled"
    return call.success_events(first.result.content) if first.result and is_settled else []


def follows_a_tried_call(tree: Tree, call: Call) -> bool:
    """Whether an open call with its key has been tried, so that it must wait for that one."""
    key = call.request.key
    calls = tree.calls_by_key[call.tool_name, key] if key is not None else ()
    return any(it.attempts and it.result is None for it in calls)


def _repeated_write(tree: Tree, call: Call) -> PastWrite | None:
    if call.is_write and (past := tree.past_writes.get(call.tool_name)) and not call.attempts:
        arguments, key = digest(call.arguments), call.request.key
        for write in past:
            if arguments in write.arguments or (key is not None and key == write.key):
                return write
    return None


def borrowed(tree: Tree) -> list[tuple[PastWrite, Call]]:
    """Each abandoned write whose result a fork has taken, in order, with a call that took it."""
    takers = {
        write.call_id: call
        for call in tree.calls.values()
        if call.has_succeeded and (write := _repeated_write(tree, call))
    }
    past = tree.rewound.writes if tree.rewound else ()
    return [(it, takers[it.call_id]) for it in past if it.call_id in takers]


def completed_writes(tree: Tree) -> list[Call]:
    """In the order of their last attempts: another may come between two attempts at a write."""
    completed = (call for call in tree.root.writes if call.has_succeeded and not call.undoes)
    return sorted(completed, key=lambda call: call.claim_number)


def may_repeat_a_write(tree: Tree, call: Call) -> bool:
    """Whether an abandoned Run may have done the same thing in other words."""
    if tree.rewound is None or not call.is_write:
        return False
    return tree.rewound.has_gaps or call.tool_name in tree.past_writes


def writes_made(tree: Tree) -> list[PastWrite]:
    """The writes of an ended tree, after those of the Runs that it abandoned."""
    made = list(tree.rewound.writes) if tree.rewound else []
    for call in completed_writes(tree):
        assert call.result is not None
        forms = [it.arguments for it in (call.as_asked, call.request) if it]
        arguments = tuple(digest(jsontext.decode(it)) for it in forms)
        content, key = call.result.content, call.request.key
        made.append(PastWrite(tree.id, call.id, call.tool_name, arguments, content, key))
    return made


# Changes


def add(tree: Tree, call: Call) -> None:
    if call.request.key is not None:
        tree.calls_by_key.setdefault((call.tool_name, call.request.key), []).append(call)


def mark_undone(tree: Tree, write: Call) -> None:
    """It matches no later call, and nor does any call that took its result."""
    write.is_undone = True
    if (key := write.request.key) is not None:
        calls = tree.calls_by_key[write.tool_name, key]
        calls[:] = [it for it in calls if not it.has_succeeded]


def change_key(tree: Tree, call: Call, key: str | None) -> None:
    """Move an amended call to its new key."""
    if (former := call.request.key) is not None:
        calls = tree.calls_by_key[call.tool_name, former]
        calls[:] = [it for it in calls if it is not call]
    call.request = replace(call.request, key=key)
    add(tree, call)
    put_in_order(tree, call)


def put_in_order(tree: Tree, call: Call) -> None:
    """Among the calls with its key, put it behind any that has begun, and otherwise in order.

    Were it simply left last, it could wait for a later write that is itself waiting for this one.
    """
    if (key := call.request.key) is not None:
        calls = tree.calls_by_key[call.tool_name, key]
        calls.sort(key=lambda it: (not (it.attempts or it.result), it.order))
