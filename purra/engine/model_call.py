"""One attempt at a model call, from its request to the facts that record it."""

import asyncio
import inspect
import logging
import random
from collections.abc import AsyncIterator
from typing import get_args

from purra.core.journal.private_events import ModelCompleted, ModelFailed, ModelProgress, Reasoning
from purra.core.journal.public_events import Payload
from purra.core.machine import requests, spending
from purra.core.machine.state import RunState, Tree
from purra.core.values import jsontext, tokens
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
)
from purra.engine.errands import Errand
from purra.engine.intake import Intake
from purra.engine.jobs import Job
from purra.engine.kit import Kit

_log = logging.getLogger("purra")


class ModelCall:
    def __init__(self, kit: Kit, tree: Tree, run: RunState, errand: Errand | None) -> None:
        assert run.attempt is not None
        self._kit, self._tree, self._run, self._attempt = kit, tree, run, run.attempt
        self._errand = errand
        self._text: list[str] = []
        self._calls: list[ToolCall] = []
        # The chunks and bytes of the reply so far, but for the text past `_text[:_counted]`.
        self._chunks = self._size = self._counted = 0
        self._charge = spending.LEAST_ESTIMATE
        self._sent = False
        self._finish: Finish | None = None

    async def perform(self, job: Job) -> list[Payload]:
        run, attempt = self._run, self._attempt
        if run.failure:
            await asyncio.sleep(self._pause_s(run.failure))
        self._sent = True
        parts = self._kit.model.stream(self._request())
        try:
            finish = await self._listen(job, parts)
        finally:
            if aclose := getattr(parts, "aclose", None):
                await aclose()
        _check_finish(finish)
        self._finish = finish
        if fault := spending.judge(run, attempt, finish):
            raise ModelError(*fault)
        text = "".join(self._text)
        if self._errand:
            return [ModelCompleted(attempt.number, text, usage=finish.usage)]
        if run.draft is not None:
            if not text and (self._calls or run.draft):
                raise ModelError("provider_error", _NO_TEXT, retryable=True)
            self._calls.clear()
        calls = await Intake(self._kit, self._tree, run).check(self._calls) if self._calls else ()
        state = finish.provider_state
        if state is not None:
            state = jsontext.decode(jsontext.encode(state))  # as it will read after a restart
        flaw = None if calls else self._check_output(text)
        return [ModelCompleted(attempt.number, text, calls, finish.usage, state, flaw)]

    def _request(self) -> ModelRequest:
        if self._errand is None:
            return requests.build(self._run, self._attempt)
        self._errand.attempt = self._attempt.number
        return ModelRequest(
            self._errand.messages,
            max_generation_tokens=self._attempt.limit,
            output_schema=self._errand.output_schema,
            purpose=self._attempt.purpose,
            limits=self._run.agent.limits,
        )

    def _check_output(self, text: str) -> str | None:
        if self._kit.output is None or not self._run.on_last_step:
            return None
        depth = self._run.agent.limits.json_depth
        try:
            data = jsontext.parse(jsontext.unwrap(text), what="the output", max_depth=depth)
            self._kit.output.load(data)
        except Exception as error:  # a type's own validator can raise anything
            is_last_try = self._run.repairs >= self._run.agent.limits.repairs
            if is_last_try and self._run.agent.presentation != "none":
                _log.warning("The output of Run %s is not valid", self._run.id, exc_info=error)
            return message_of(error)[:2000] or describe(error)
        return None

    async def _listen(self, job: Job, parts: AsyncIterator[ReplyPart]) -> Finish:
        number, shown = self._attempt.number, requests.shown_as(self._run, self._attempt)
        on_text = self._errand and self._errand.on_text
        charges_ahead = not shown and self._run.order.budgets.max_run_generation_tokens is not None
        finish = None
        async for part in parts:
            if type(part) is TextDelta and type(text := part.text) is str:
                self._text.append(text)
                if shown and text and job.post(shown(text, number)):
                    await job.drained()
                elif charges_ahead:
                    self._charge_ahead(job)
                if on_text and inspect.isawaitable(heard := on_text(text, number)):
                    await heard
            elif type(part) is ReasoningDelta and type(text := part.text) is str:
                self._count(text)
                if text and job.post(Reasoning(text, number)):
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

    def _heard_tokens(self) -> int:
        """Text is counted only when this is asked, to spare a fast public stream the cost."""
        for text in self._text[self._counted :]:
            self._count(text)
        self._counted = len(self._text)
        return tokens.of_stream(self._chunks, self._size)

    def _charge_ahead(self, job: Job) -> None:
        """Private text is not journalled, so record what a crash should cost, in growing steps."""
        if (heard := self._heard_tokens()) > self._charge:
            self._charge = heard + heard // 4 + spending.LEAST_ESTIMATE
            job.post(ModelProgress(self._attempt.number, self._charge))

    def halted(self) -> list[Payload]:
        usage = self._finish and self._finish.usage
        generated = usage.generation_tokens if usage else self._heard_tokens()
        # The least is charged anyway, but for a child's call that seems to have been silent.
        is_child, was_silent = self._run.call_id is not None, self._sent and not generated
        if generated > spending.LEAST_ESTIMATE or (is_child and not was_silent):
            return [ModelProgress(self._attempt.number, max(generated, spending.LEAST_ESTIMATE))]
        return []

    def failed(self, error: BaseException) -> list[Payload]:
        # Only a ModelError is written for the public.
        quotes_host = not (isinstance(error, ModelError) and hasattr(error, "code"))
        network = quotes_host and any(isinstance(it, OSError) for it in causes(error))
        if quotes_host:
            _log.warning("The gateway of Run %s raised", self._run.id, exc_info=error)
        if not (isinstance(error, PurraError) and hasattr(error, "code")):
            error = ModelError("gateway_error", describe(error))
        retry_after = getattr(error, "retry_after", None)
        if not isinstance(retry_after, int | float):
            retry_after = None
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
        )
        return [failure]

    def _estimate(self, code: str) -> Usage | None:
        run, attempt, heard = self._run, self._attempt, self._heard_tokens()
        if self._finish:
            return None if self._finish.usage else spending.unreported(run, attempt, heard)
        # A request that was turned away cost nothing; one that went silent may have.
        return spending.estimate(run, attempt, heard) if heard or code in _MAY_HAVE_RUN else None

    def _pause_s(self, failure: ModelFailed) -> float:
        retries = self._run.agent.retries
        ceiling = min(retries.backoff_s * 2 ** min(self._run.failures - 1, 30), retries.max_wait_s)
        return max(random.uniform(ceiling / 2, ceiling), failure.retry_after or 0)


_MAY_HAVE_RUN = frozenset({"truncated_stream", "model_timeout"})
_NO_TEXT = "The model was asked for text alone, and gave none. Try again."


def _check_finish(finish: Finish) -> None:
    """An unknown reason may stand for a cut reply."""
    try:
        check_choice("The gateway's Finish.reason", finish.reason, get_args(FinishReason))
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
            if count >= 2**63:  # budgets are reckoned in floats, which it could overflow
                raise invalid(f"The gateway's Usage.{name} is too large to be a count of tokens.")
