"""What follows a failed model call: another model, a pause, or a sleep.

A *round* asks each model of a `Fallback` in turn, until one answers. If none does, but one of the
failures was retryable, the Run pauses and begins another round. Once `max_retries` is used up, a
Run with patience sleeps between rounds instead. Both are waits, so a restart does not shorten them.
"""

from datetime import UTC, datetime

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import waits
from purra.core.machine.agent_loop.state import AgentRunState, Tries
from purra.core.machine.state import Changes, Tree, Wait
from purra.core.values.config import digest
from purra.core.values.model import is_outage
from purra.core.values.quotas import QUOTA_SPENT

# A Run that loses the race for a rate-limited gateway keeps its retries, this many times a call.
_MOST_FREE_RETRIES = 10
_SHORTEST_SLEEP_S = 0.05
# Sleeps grow to `max_wait_s`, or to this if that is less.
_LEAST_SLEEP_CAP_S = 60.0

# Decisions


def try_again(tree: Tree, run: AgentRunState, least_size: int) -> list[Payload]:
    """The events that lead from a failure to another try, or none if the Run must give up.

    A request that the first model refuses is given up on. A later model's refusal, such as of its
    key, must not be the end of a Run that another model may yet answer.
    """
    if (failure := run.program.failure) is None:
        return []
    was_refused_by_a_spare = run.program.model_index > 0 and not failure.finished
    may_go_on = was_refused_by_a_spare or is_outage(failure.code, failure.retryable)
    return move_on(tree, run, least_size) if may_go_on else []


def move_on(tree: Tree, run: AgentRunState, least_size: int) -> list[Payload]:
    """The events that leave the current model for the next try, if there may be one.

    1. The round goes on, if it has a model left.
    2. A Run with patience sleeps if it has begun to, or if its call was not even sent: others have
       then found an outage, which a pause would not outlast.
    3. Otherwise it pauses while it has retries, and then sleeps if it can.
    """
    if (index := next_model(run, least_size)) is not None:  # 1
        return [private.ModelSwitched(index)]
    retries, tries = run.agent.retries, run.program.tries
    if tries is None or (cause := tries.retryable_failure) is None:
        return []
    sleep = _sleep(tree, run, tries, cause)
    if sleep and (tries.sleeps or cause.unsent):  # 2
        return [sleep]
    is_free = cause.lost_race and tries.free_retries < _MOST_FREE_RETRIES
    has_retry = is_free or tries.retries < retries.max_retries
    if has_retry and (cause.retry_after or 0) <= retries.max_wait_s:  # 3
        due_at = _due_at(tree, run, tries, cause, _pause_s(run, tries))
        return [private.ModelPaused(due_at, is_free)]
    return [sleep] if sleep else []


def next_model(run: AgentRunState, least_size: int) -> int | None:
    """The index of the round's next model whose window can hold a request of that many tokens."""
    agent = run.agent
    for index in range(run.program.model_index + 1, len(agent.fallbacks) + 1):
        window = agent.model_at(index).context_window
        if window is None or least_size < window:
            return index
    return None


def patience_ends_at(tree: Tree, run: AgentRunState) -> float | None:
    """The Unix time of its last try, should its calls go on failing. None if it has no patience."""
    patience_s, tries = run.agent.retries.patience_s, run.program.tries
    if not patience_s or tree.root.request.unstored:
        return None
    return (tries.first_failed_at if tries else tree.now) + patience_s


def is_waiting(tree: Tree, run: AgentRunState) -> bool:
    return _key(run) in tree.waits


def _sleep(
    tree: Tree, run: AgentRunState, tries: Tries, cause: private.ModelFailed
) -> public.RunSleeping | None:
    ends_at = patience_ends_at(tree, run)
    if ends_at is None or tries.last_failed_at + (cause.retry_after or 0) >= ends_at:
        return None
    ceiling_s = min(
        max(_pause_s(run, tries), _SHORTEST_SLEEP_S) * 2 ** min(tries.sleeps, 30),
        max(run.agent.retries.max_wait_s, _LEAST_SLEEP_CAP_S),
    )
    due_at = min(_due_at(tree, run, tries, cause, ceiling_s), ends_at)
    return public.RunSleeping(datetime.fromtimestamp(due_at, UTC), cause.code)


def _pause_s(run: AgentRunState, tries: Tries) -> float:
    retries = run.agent.retries
    return float(min(retries.backoff_s * 2 ** min(tries.retries, 30), retries.max_wait_s))


def _due_at(
    tree: Tree, run: AgentRunState, tries: Tries, cause: private.ModelFailed, ceiling_s: float
) -> float:
    """Jitter takes off up to half."""
    pause_s = min(ceiling_s, 1e9) * (1 - jitter(tree, run) / 2)
    return tries.last_failed_at + max(pause_s, cause.retry_after or 0)


def jitter(tree: Tree, run: AgentRunState) -> float:
    """A number from 0 to 1. It comes from a digest, as the core has no random numbers."""
    return int(digest([run.id, tree.model_attempts])[:4], 16) / 0xFFFF


def _key(run: AgentRunState) -> str:
    return f"retry {run.id}"


# Changes


def note_failure(tree: Tree, run: AgentRunState, failure: private.ModelFailed) -> None:
    loop = run.program
    tries = loop.tries = loop.tries or Tries(tree.now, tree.now)
    loop.failure, tries.last_failed_at = failure, tree.now
    if not failure.unsent:
        tries.sent_to.add(loop.model_index)
    best = tries.retryable_failure
    if failure.retryable and (
        best is None or (failure.retry_after or 0) <= (best.retry_after or 0)
    ):
        tries.retryable_failure = failure


def forget(tree: Tree, run: AgentRunState) -> None:
    """Begin again with the first model, and with no pause."""
    loop = run.program
    loop.failure, loop.tries, loop.model_index = None, None, 0
    loop.window.compacting_for = 0
    waits.end(tree, _key(run))


def note_failed_task(tree: Tree, run: AgentRunState) -> None:
    """If it was to make room for a later model, the round that needed that goes on."""
    loop = run.program
    if loop.window.compacting_for:
        loop.failure, loop.model_index = None, loop.window.compacting_for
    else:
        forget(tree, run)


def _end_round(run: AgentRunState) -> Tries:
    loop, tries = run.program, run.program.tries
    assert tries is not None
    _turn_to(run, 0)
    tries.retryable_failure = None
    if loop.window.compacting_for:  # the first model may not need that compaction
        run.must_halt, loop.window.compacting_for, loop.window.refusal = run.busy, 0, None
    return tries


def _switched(tree: Tree, run: AgentRunState, event: private.ModelSwitched) -> None:
    assert 0 < event.index <= len(run.agent.fallbacks)
    _turn_to(run, event.index)


def _turn_to(run: AgentRunState, index: int) -> None:
    loop = run.program
    if index != loop.model_index:  # what a compaction did for one window says nothing of another
        loop.window.is_new_model, loop.window.overflowed = index > 0, False
    loop.failure, loop.no_room, loop.model_index = None, None, index


def _paused(tree: Tree, run: AgentRunState, event: private.ModelPaused) -> None:
    tries = _end_round(run)
    tries.free_retries += event.free
    tries.retries += not event.free
    resumed = (private.ModelResumed(),)
    driven_s = tree.driven_s + event.until - tries.last_failed_at
    waits.begin(tree, Wait(_key(run), run.id, None, event.until, resumed, due_driven_s=driven_s))


def _sleeping(tree: Tree, run: AgentRunState, event: public.RunSleeping) -> None:
    if event.call_id:  # a tool's sleep has an event of its own, and this one is for readers
        return
    if run.program.no_room and event.reason == QUOTA_SPENT:
        # A sleep for a quota says nothing about the model, so it ends no round. Nor is it progress:
        # the calls that kill a process may be the very ones that have used the quota up.
        run.program.no_room, cause = None, None
    else:
        _end_round(run).sleeps += 1
        cause, tree.crashes = event.reason, 0
    due_at, woken = event.until.timestamp(), (public.RunWoken(),)
    waits.begin(tree, Wait(_key(run), run.id, None, due_at, woken, is_sleep=True, cause=cause))
    # A planner or a compaction that waits for this call starts again when the Run wakes.
    run.must_halt = run.busy


def _wait_ended(tree: Tree, run: AgentRunState, event: object) -> None:
    """After a tool's sleep there is none to end, since no model call is made meanwhile."""
    waits.end(tree, _key(run))


CHANGES: Changes = {
    private.ModelSwitched: _switched,
    private.ModelPaused: _paused,
    private.ModelResumed: _wait_ended,
    public.RunSleeping: _sleeping,
    public.RunWoken: _wait_ended,
}
