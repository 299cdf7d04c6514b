"""Checks of each message's way from its sender to the model, and to the chat page.

The conversation is worked out here from the order in which things reached the store.
"""

import math
import re
from itertools import pairwise

from purra import Session
from purra.core.values import prompts
from tests.simulation.checks.exclusions import (
    excuse,
    for_cut_lineage,
    for_overtaken,
    for_stalled_repeat,
)
from tests.simulation.checks.journals import ENDINGS, UNSURE
from tests.simulation.store import finish, texts_in

_REFUSALS = ("session_moved_on", "already_forked", "already_retried", "already_undone")
_REFUSALS += ("undo_overtaken",)


def session_of(world, run_id):
    return world.store.runs[run_id][0].data["session"]


def was_refused(world, run_id):
    """Whether it is a retry, a fork or an undo that another Run came in the way of."""
    return any(it.data.get("code") in _REFUSALS for it in world.store.runs[run_id])


def beginning(world, root):
    """The entry with which a lineage took its place in its session, if it ever did."""
    journal = world.store.journals[root]
    if was_refused(world, journal[0].run_id):
        return None
    if any(it.kind in ("run.queued", "run.scheduled") for it in journal):
        return next((it for it in journal if it.kind == "run.admitted"), None)
    return journal[0]


def _lineages_in(world, session):
    starts = [beginning(world, root) for root in world.store.journals]
    starts = [it for it in starts if it and session and session_of(world, it.run_id) == session]
    return [it.run for it in sorted(starts, key=lambda it: it.at)]


def before(world, root):
    """The lineages whose turns lead up to this one's. A fork has what its origin had."""
    if origin := world.scenario.origins.get(root):
        return before(world, origin)
    roots = _lineages_in(world, session_of(world, world.store.run_ids[root][0]))
    return _up_to(world, roots[roots.index(root) - 1]) if root in roots[1:] else []


def _up_to(world, root):
    return [*before(world, root), root]


def _said(world, run, until=None, by=math.inf):
    """A Run's input, and what steered it or its retries."""
    journal = world.store.journals[run.partition("/")[0]][: until and until.seq]
    steers = [it for it in journal if it.run == run and it.kind == "message.stored" and it.at <= by]
    steers = [it for it in steers if not was_refused(world, it.run_id)]
    return [*world.store.inputs.get(run, [run]), *(text for it in steers for text in texts_in(it))]


def messages_are_stored_once(world):
    for text in dict.fromkeys(it.text for it in world.sent):
        tries = [it for it in world.sent if it.text == text]
        entries, told = world.store.messages.get(text, []), [it.run_id for it in tries if it.run_id]
        may_be_stored = any(it.code in UNSURE for it in tries)
        if entries[1:] and entries[0].run_id in world.store.deleted:  # and its key went with it
            continue
        if entries[1:] and excuse(world, for_stalled_repeat(world, tries, entries), text):
            continue
        if not bool(told) <= len(entries) <= may_be_stored:
            world.fail("messages are stored once", f"{text} was stored {len(entries)} times")
        elif told:
            entry, how = entries[0], tries[0].how
            world.count("outcome", f"{how}: {_BECAME[entry.kind]}{', repeated' * bool(told[1:])}")
            if any(world.store.names[it] != entry.run for it in told):
                world.fail("messages are stored once", f"{text} was said to be in {told}")
            if entry.kind == "message.stored" and _is_lost(world, entry, how):
                world.fail("messages are stored once", f"{text} joined a Run that has no turn")


_BECAME = {"run.configured": "began a Run", "message.stored": "joined a Run"}


def _is_lost(world, entry, how):
    """Whoever steers a queued Run knows that it may be canceled, but `submit` picks the Run."""
    never_began = how == "steer" and not beginning(world, entry.run)
    return session_of(world, entry.run_id) and (was_refused(world, entry.run_id) or never_began)


def senders_keep_their_order(world):
    store = world.store
    for job in world.scenario.jobs:
        places = []
        for text in job.after, job.name:
            for entry in store.messages.get(text, [])[:1]:
                # A Run that is canceled in the queue loses its place, even if it is retried.
                if (start := beginning(world, entry.run)) and start.run_id == entry.run_id:
                    places.append((start.at, entry.seq))
        if places != sorted(places) and not excuse(world, for_overtaken(world, job), job.name):
            world.fail("senders keep their order", f"{job.name} came before {job.after}")


def requests_have_each_message_once(world):
    """A request has all that was said before it, in order, unless that was compacted."""
    for charge in world.provider.bill:
        run, start = charge.run, charge.start
        if "purpose" in start.data:
            continue
        earlier = [] if "/" in run else before(world, run)
        expected = [text for it in earlier for text in _said(world, it, by=charge.at)]
        expected += _said(world, run, start)
        users = [it.text for it in charge.messages if it.role == "user"]
        found = [it for it in users if re.fullmatch(r"[rm][\d/]+", it)]
        # A session that is repaired after a refusal loses the text of unanswered messages.
        if world.scenario.context_window or prompts.MESSAGE_LEFT_OUT in users:
            expected = [it for it in expected if it in found]
        # A deletion takes a turn out, and that of a fork brings back those that it had rewound.
        if any(it.at <= charge.at for it in world.store.deleted.values()):
            expected = [*found[: -len(own := _said(world, run, start)) or None], *own]
            expected = found if world.scenario.context_window else expected
        calls = [call.id for it in charge.messages for call in it.tool_calls]
        results = [it.tool_call_id for it in charge.messages if it.role == "tool"]
        if found != expected or calls != results or len(set(calls)) != len(calls):
            problem = f"{run} sent {found}, not {expected}, with the calls {calls}"
            world.fail("requests have each message once", problem)


def no_message_is_left_unread(world):
    """The last call to the model before a Run completes began after its last message."""
    for journal in world.store.journals.values():
        for ending in (it for it in journal if it.kind == "run.completed"):
            own = [it for it in journal if it.run == ending.run]
            kinds = [it.kind for it in own if it.kind == "message.stored" or _is_own_call(it)]
            if kinds[-1:] == ["message.stored"]:
                world.fail("no message is left unread", f"{ending.run} completed with one")


def _is_own_call(entry):
    return entry.kind == "model.started" and "purpose" not in entry.data


def forks_ask_what_was_asked(world):
    store = world.store
    for forked in world.forked:
        world.count("outcome", f"host's fork: {forked.code or 'accepted'}")
        if forked.run_id is None:
            continue
        name, origin = store.names[forked.run_id], store.names[forked.origin]
        ending = store.latest(origin, run_id=forked.origin, kind="run.stopping", run=origin)
        asked = _said(world, origin, ending)
        session = forked.session or session_of(world, forked.origin)
        true = [forked.input] if forked.input else asked, session
        if (store.inputs[name], session_of(world, forked.run_id)) != true:
            world.fail("forks ask what was asked", f"{name} has {store.inputs[name]}, not {true}")
        if beginning(world, name):
            way = "branch" if forked.session else "edit" if forked.input else "regenerate"
            world.count("outcome", f"fork: {way}")
            world.count(
                "outcome", f"fork of a {'fork' if origin in world.scenario.origins else 'Run'}"
            )


def pages_show_the_conversation(world):
    """`Session.messages` never has a message twice, and in the end has each in its place."""
    store = world.store
    for _, messages in world.pages:
        texts = [it.content for it in messages if it.role == "user"]
        if any(texts.count(it) > max(len(store.messages.get(it, ())), 1) for it in texts):
            world.fail("pages show the conversation", f"a page showed {texts}")
    for session in filter(None, dict.fromkeys(session_of(world, id) for id in store.runs)):
        if any(session_of(world, it) for it in store.deleted):  # a branch may lack that turn too
            continue
        true, roots = [], _lineages_in(world, session)
        for root in _up_to(world, roots[-1]) if roots else []:
            true += _said(world, root)
            endings = [it for it in store.journals[root] if it.run == root and it.kind in ENDINGS]
            has_answer = endings[-1].kind == "run.completed" and not world.scenario.is_undo(root)
            true += [f"answer of {root}"] * has_answer
        shown = [
            it.content if it.role == "user" else f"answer of {store.names[it.run_id]}"
            for it in finish(Session(store.repository, session).messages(private=True))
        ]
        if shown != true:
            world.fail("pages show the conversation", f"{session} shows {shown}, not {true}")


def runs_take_turns(world):
    """A session, or a Run with its forks, has one Run at work. A queue keeps its order."""
    store, groups = world.store, {}
    for run_id, journal in store.runs.items():
        if work := [it for it in journal if it.kind in _WORK]:
            root = store.names[run_id]
            ends = [it.at for it in journal if it.run == root and it.kind in ENDINGS]
            span = work[0].at, min(ends, default=world.now), run_id
            for key in session_of(world, run_id), world.scenario.job_of(root).name:
                groups.setdefault(key, []).append(span)
    groups.pop(None, None)
    for key, spans in groups.items():
        for (_, ended, one), (began, _, other) in pairwise(sorted(spans)):
            case = for_cut_lineage(world, store.names[one], store.names[other], began)
            if began < ended and not excuse(world, case, store.label(other)):
                world.fail("runs take turns", f"{store.label(other)} ran with {store.label(one)}")
        # They are in the order of their creation. One with a `start_at` joins when it is due.
        unscheduled = [
            it for it in spans if world.scenario.job_of(store.names[it[2]]).start_s is None
        ]
        is_session = key == session_of(world, spans[0][2])  # branches form no queue
        if is_session and unscheduled != sorted(unscheduled):
            world.fail(
                "runs take turns", f"{[store.label(it[2]) for it in sorted(spans)]} began so"
            )


_WORK = ("model.started", "tool.started", "setup.started")
