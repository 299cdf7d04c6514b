"""Performs one model call: sends the request, streams the reply, and checks it."""

import inspect
import logging
from collections.abc import AsyncIterator
from typing import get_args

from msgspec import structs

from purra.core.journal.private_events import (
    AnswerExtracted,
    ModelCompleted,
    ModelFailed,
    ModelProgress,
    Reasoning,
)
from purra.core.journal.public_events import Payload
from purra.core.machine import quotas
from purra.core.machine.agent_loop import costs, model_budget, provider_states, requests
from purra.core.machine.agent_loop.host_activities import current_task
from purra.core.machine.agent_loop.model_calls import current_attempt
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.values import extraction, jsontext, tokens
from purra.core.values.checks import check_choice, check_count
from purra.core.values.errors import ModelError, PurraError, causes, describe, invalid, message_of
from purra.core.values.messages import ToolCall
from purra.core.values.model import (
    Finish,
    FinishReason,
    ModelRequest,
    ReasoningDelta,
    ReplyPart,
    TextDelta,
    Usage,
    WindowFull,
    is_outage,
)
from purra.engine import gateway_health
from purra.engine.activities import quota_check
from purra.engine.activities.assignment import Assignment
from purra.engine.activities.call_checks import check_calls
from purra.engine.activities.jobs import Job, Performer
from purra.engine.activities.model_queue import ask_to_send
from purra.tools.shapes import Shape

_log = logging.getLogger("purra")


class ModelPerformer(Performer):
    def __init__(self, assignment: Assignment) -> None:
        self._runtime, self._tree = assignment.runtime, assignment.tree
        self._run: AgentRunState = assignment.run
        self._assignment, self._announced_at = assignment, self._tree.now
        self._attempt = current_attempt(self._run)
        self._gateway = self._runtime.gateways[self._run.program.model_index]
        is_for_task = current_task(self._run) is not None
        self._task = assignment.model_tasks[self._run.id].latest if is_for_task else None
        self._text: list[str] = []
        self._calls: list[ToolCall] = []
        # The chunks and bytes of the reply so far. Of its text, they cover `_text[:_counted]`.
        self._chunks = self._size = self._counted = 0
        # The generated tokens that the journal would charge, if we crashed now.
        self._charge = model_budget.LEAST_ESTIMATE
        self._sent = self._has_yielded = False
        self._finish: Finish | None = None

    async def perform(self, job: Job) -> list[Payload]:
        run, attempt = self._run, self._attempt
        covering = attempt.bound and quotas.covering(self._tree, run)
        if covering and (
            instead := await quota_check.check(self._assignment, covering, self._announced_at)
        ):
            return [instead]
        health = gateway_health.of(self._gateway)
        if health and (instead := ask_to_send(health, self._tree, run)):
            return [instead]
        self._sent = True
        parts = self._gateway.stream(self._request())
        try:
            finish = await self._read_reply(job, parts)
        finally:
            if aclose := getattr(parts, "aclose", None):
                await aclose()
        _check_finish(finish)
        self._finish = finish
        if health := gateway_health.of(self._gateway):
            health.note_success()
        if refusal := model_budget.reason_to_refuse(
            run,
            attempt.limit,
            finish,
            was_bounded=attempt.is_bounded,
            had_whole_budget=attempt.has_whole_budget,
        ):
            raise ModelError(*refusal)
        text, cost = "".join(self._text), costs.of_usage(run, finish.usage)
        if self._task:
            return [ModelCompleted(attempt.number, text, usage=finish.usage, cost=cost)]
        if (draft := run.program.answer.draft) is not None:  # so it was offered no tools
            if draft.invalid and not text and (self._calls or draft.text):
                raise ModelError("provider_error", _NO_TEXT, retryable=True)
            self._calls.clear()
        calls = (
            await check_calls(self._runtime, self._tree, run, self._calls) if self._calls else ()
        )
        state = finish.provider_state
        if state is not None:
            state = jsontext.decode(jsontext.encode(state))  # as it will read after a restart
            if run.agent.fallbacks:
                state = provider_states.wrap(state, run.agent, run.program.model_index)
        reply = ModelCompleted(attempt.number, text, calls, finish.usage, state, cost=cost)
        if calls or self._runtime.output is None or not run.program.on_last_step:
            return [reply]
        return self._read_output(reply, self._runtime.output)

    def _request(self) -> ModelRequest:
        if self._task:
            self._task.attempt = self._attempt.number
        prompt = self._task.prompt if self._task else requests.next_prompt(self._run)
        return requests.build(self._run, self._attempt, prompt)

    def _read_output(self, reply: ModelCompleted, output: Shape) -> list[Payload]:
        """The events for a reply that must give the typed output."""
        agent = self._run.agent
        try:
            found = extraction.extract(
                reply.text, output.schema, output.load, max_depth=agent.limits.json_depth
            )
        except Exception as error:  # a type's own validator can raise anything
            is_last_try = self._run.program.answer.repairs >= agent.limits.repairs
            if is_last_try and agent.presentation != "none":
                _log.warning("The output of Run %s is not valid", self._run.id, exc_info=error)
            return [structs.replace(reply, invalid=message_of(error)[:2000] or describe(error))]
        return [reply] if found == reply.text.strip() else [AnswerExtracted(found), reply]

    async def _read_reply(self, job: Job, parts: AsyncIterator[ReplyPart]) -> Finish:
        number = self._attempt.number
        delta = requests.public_delta(self._run, self._attempt.purpose)
        on_text = self._task and self._task.on_text
        charges_ahead = (
            not delta and self._run.request.budgets.max_run_generation_tokens is not None
        )
        finish = None
        async for part in parts:
            self._has_yielded = True
            if type(part) is TextDelta and type(text := part.text) is str:
                self._text.append(text)
                if delta and text and job.queue_delta(delta(text, number)):
                    await job.drained()
                elif charges_ahead:
                    self._charge_ahead(job)
                if on_text and inspect.isawaitable(returned := on_text(text, number)):
                    await returned
            elif type(part) is ReasoningDelta and type(text := part.text) is str:
                self._count(text)
                if text and job.queue_delta(Reasoning(text, number)):
                    await job.drained()
            elif type(part) is ToolCall and type(part.name) is type(part.arguments) is str:
                self._calls.append(part)
                self._count(part.arguments or part.name)
            elif type(part) is Finish:
                finish = part
            else:
                raise TypeError(f"it yielded a malformed or unknown {type(part).__name__}")
        if finish is None:
            message = "The model's reply stopped before its end. Try again."
            raise ModelError("truncated_stream", message, retryable=True)
        return finish

    def _count(self, text: str) -> None:
        self._chunks += bool(text)
        self._size += jsontext.utf8_size(text)

    def _received_tokens(self) -> int:
        """Text is counted only now, so that a fast public stream does not pay for counting."""
        for text in self._text[self._counted :]:
            self._count(text)
        self._counted = len(self._text)
        return tokens.of_stream(self._chunks, self._size)

    def _charge_ahead(self, job: Job) -> None:
        """Journal what a crash should be charged, since the private text itself is not journalled.

        The amount runs ahead of the text by a quarter, so that a long reply needs few commits.
        """
        if (received := self._received_tokens()) > self._charge:
            self._charge = received + received // 4 + model_budget.LEAST_ESTIMATE
            job.queue(ModelProgress(self._attempt.number, self._charge))

    def halted(self) -> list[Payload]:
        usage = self._finish and self._finish.usage
        generated = usage.generation_tokens if usage else self._received_tokens()
        # `ModelCallActivity.events_after_interruption` makes the charge. Report the progress
        # wherever its default, which is for a call that gave no text, would be wrong.
        is_child, was_silent = self._run.call_id is not None, self._sent and not generated
        if generated > model_budget.LEAST_ESTIMATE or (is_child and not was_silent):
            return [
                ModelProgress(self._attempt.number, max(generated, model_budget.LEAST_ESTIMATE))
            ]
        return []

    def failed(self, error: BaseException) -> list[Payload]:
        if isinstance(error, WindowFull):
            self._finish = error.finish
        # A ModelError's message is meant for the public. Any other may quote the host's code.
        quotes_host = not (isinstance(error, ModelError) and hasattr(error, "code"))
        network = quotes_host and any(isinstance(it, OSError) for it in causes(error))
        if quotes_host:
            _log.warning("The gateway of Run %s raised", self._run.id, exc_info=error)
        may_be_billed = quotes_host or getattr(error, "_may_be_billed", False)
        if not (isinstance(error, PurraError) and hasattr(error, "code")):
            error = ModelError("gateway_error", describe(error))
        retry_after = getattr(error, "retry_after", None)
        if not isinstance(retry_after, int | float):
            retry_after = None
        tries = self._run.program.tries
        failure = ModelFailed(
            self._attempt.number,
            str(error.code),
            message_of(error),
            retryable=bool(getattr(error, "retryable", False)),
            retry_after=None if retry_after is None else min(max(0.0, retry_after), 1e9),
            finished=self._finish is not None,
            usage=self._finish.usage if self._finish else None,
            estimate=self._estimate(error.code),
            quotes_host=quotes_host,
            network=network,
            lost_race=bool(retry_after and tries and self._has_served_since(tries.last_failed_at)),
        )
        failure = self._with_cost(failure, may_be_billed)
        if is_outage(failure.code, failure.retryable) and not failure.finished:
            is_evidence = not (tries and self._has_served_since(tries.first_failed_at))
            gateway_health.note_failure(
                self._gateway, self._run.id, failure, is_evidence=is_evidence
            )
        return [failure]

    def _with_cost(self, failure: ModelFailed, may_be_billed: bool) -> ModelFailed:
        """A call is free only if the provider is known to have refused it outright."""
        run, attempt = self._run, self._attempt
        if failure.usage:
            return structs.replace(failure, cost=costs.of_usage(run, failure.usage))
        if not (
            self._sent
            and (may_be_billed or self._has_yielded or failure.estimate or failure.finished)
        ):
            return failure
        estimate = model_budget.estimate_cut_off(run, attempt.limit, self._received_tokens())
        return structs.replace(failure, died=True, cost=attempt.cost_if_dead(run, estimate))

    def _estimate(self, code: str) -> Usage | None:
        """What to charge for a failed call that has not reported its usage."""
        run, limit, received = self._run, self._attempt.limit, self._received_tokens()
        if self._finish:
            return (
                None
                if self._finish.usage
                else model_budget.estimate_unreported(run, limit, received)
            )
        # A request that was refused cost nothing. One that timed out, or was cut off, may have.
        if received or code in _MAY_HAVE_RUN:
            return model_budget.estimate_cut_off(run, limit, received)
        return None

    def _has_served_since(self, unix_time: float) -> bool:
        health = gateway_health.of(self._gateway)
        return health is not None and health.succeeded_at > unix_time


_FINISH_REASONS = get_args(FinishReason)
_MAY_HAVE_RUN = frozenset({"truncated_stream", "model_timeout"})
_NO_TEXT = "The model was asked for text alone, and gave none. Try again."


def _check_finish(finish: Finish) -> None:
    """An unknown reason is refused, since it may mean that the reply was cut off."""
    try:
        check_choice("The gateway's Finish.reason", finish.reason, _FINISH_REASONS)
        if finish.usage is not None:
            _check_usage(finish.usage)
    except PurraError as error:
        raise ModelError("gateway_error", error.message) from None


def _check_usage(usage: Usage) -> None:
    """A bad count would make the journal unreadable, or refund the budget."""
    for name in Usage.__slots__:
        count = getattr(usage, name)
        if count is not None or name in ("input_tokens", "generation_tokens"):
            check_count(f"The gateway's Usage.{name}", count)
            if count >= 2**63:  # budgets are computed in floats, which it could overflow
                raise invalid(f"The gateway's Usage.{name} is too large to be a count of tokens.")
