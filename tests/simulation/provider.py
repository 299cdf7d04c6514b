"""A model provider that follows the scenario's scripts, and keeps its own bill."""

import asyncio
import json
import math
import re
import time
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import takewhile

from purra import (
    Finish,
    ModelCapabilities,
    ModelError,
    ModelRequest,
    ReasoningDelta,
    TextDelta,
    ToolCall,
    Usage,
)
from tests.simulation.releases import EXPLICIT_UNIT, MODELS
from tests.simulation.scenario import root_of
from tests.simulation.store import Entry

# Four bytes, which is what the engine takes a token to be when it must estimate.
TOKEN = "word"
# The typed output, which the model gives after a different one in its thinking.
FINAL = ["final"]
_TYPED = f'<think>["draft"]</think> {json.dumps(FINAL)}'


@dataclass
class Charge:
    """One line of the bill. `start` is the `model.started` event of the attempt.

    `unix_time` is by the caller's clock. A call is `refused` if an outage stopped it at the door.
    """

    run: str
    start: Entry
    gateway: "Gateway"
    limit: int | None
    request: ModelRequest
    at: float
    unix_time: float
    tokens: int = 0
    error: str | None = None
    omitted_usage: bool = False
    refused: bool = False
    # When its last word was sent, if it gave an answer and no tool call.
    answered_at: float | None = None
    # When it failed, if it then asked for a pause, and for how long.
    failed_at: float = math.inf
    retry_after: float | None = None
    # Where there are prices, its input is billed from when it is let in, unless it is then refused.
    input: Usage | None = None

    @property
    def messages(self):
        return self.request.messages

    @property
    def usage(self):
        return self.input and replace(self.input, generation_tokens=self.tokens)

    @property
    def cost(self):
        return self.gateway.cost_of(self.usage) if self.input else Decimal(0)


@dataclass
class Outage:
    """Until then, this `share` of the calls to these models gets this error."""

    models: list
    until: float
    code: str
    retry_after: float | None
    share: float


class Gateway:
    """Its calls are billed at the `tariff` that its release knows of."""

    def __init__(self, provider, model, tariff, usage="reported", context_window=None, tenant=None):
        self._provider, self._usage, self.model = provider, usage, model
        self.tenant, self.tariff = tenant, tariff
        most_tokens, windows = MODELS[model]
        self.window = context_window and context_window * windows
        self.capabilities = ModelCapabilities(
            model,
            reports_usage=usage != "absent",
            context_window=self.window,
            max_generation_tokens=most_tokens,
            price=provider.pricing and provider.pricing.price(model, tariff),
        )

    def cost_of(self, usage):
        return self._provider.pricing.cost(self.model, self.tariff, usage)

    def stream(self, request):
        return self._provider.stream(self, request, self._usage == "reported")


class Provider:
    def __init__(self, world):
        self._world, self.pricing = world, world.scenario.pricing
        self.bill, self.outages = [], []

    async def stream(self, gateway, request, reports_usage):
        world, limit = self._world, request.max_generation_tokens
        start = self._find_start(request)
        run, received = start.run, replace(request, messages=list(request.messages))
        charge = Charge(run, start, gateway, limit, received, world.now, time.time())
        self.bill.append(charge)
        world.faults.model_called(run)
        await self._refuse_if_away(charge)
        if _latest_results_size(request) > 1500 and world.faults.model_does("overflows"):
            charge.error = "context_exceeded"
            raise ModelError(charge.error, "Injected.")
        charge.input = self.pricing and self.pricing.count_input(request, world.random)
        parts = self._odd_reply(request) or self._reply(request, run)
        fails_at = world.random.randrange(len(parts)) if world.faults.provider_errs() else None
        reason = "tool_calls" if type(parts[-1][0]) is ToolCall else "stop"
        with world.working(run):
            for index, (part, tokens) in enumerate(parts):
                await asyncio.sleep(self._gap_s())
                if index == fails_at:
                    raise self._error(charge, has_yielded=index > 0)
                if limit is not None and charge.tokens + tokens > limit:
                    reason, tokens = "length", limit - charge.tokens
                    part = TextDelta(TOKEN * tokens)
                charge.tokens += tokens
                yield part
                if reason == "length":
                    break
            gap_s, is_answer = self._gap_s(), reason == "stop" and request.purpose == "work"
            if is_answer:
                world.races.answer_ends(start, gap_s)
            await asyncio.sleep(gap_s)
        charge.answered_at = world.now if is_answer else None
        world.log(f"model generates {charge.tokens} tokens for {run}")
        charge.omitted_usage = not reports_usage
        usage = charge.usage or Usage(input_tokens=10, generation_tokens=charge.tokens)
        usage = usage if reports_usage else None
        state = {"by": gateway.model} if world.scenario.features else None
        yield Finish(reason, usage=usage, applied_max_generation_tokens=limit, provider_state=state)

    async def _refuse_if_away(self, charge):
        world = self._world
        for outage in self.outages:
            applies = world.now < outage.until and charge.gateway.model in outage.models
            if applies and world.chance(outage.share):
                charge.refused = True
                with world.working(charge.run):
                    await asyncio.sleep(world.random.random() * 0.05)
                retryable = outage.code != "quota_exceeded"
                raise self._fail(charge, outage.code, retryable, outage.retry_after)

    def _find_start(self, request):
        """The `model.started` event for a request. There must be one that is not yet billed."""
        store, billed = self._world.store, [charge.start for charge in self.bill]
        for runs in self._runs_for(request):
            own = {"kind": "model.started", "process": self._world.loop.process}
            starts = [store.latest(root_of(run), run=run, **own) for run in runs]
            starts = [it for it in starts if it and it not in billed]
            if starts := [it for it in starts if it.data.get("purpose", "work") == request.purpose]:
                return max(starts, key=lambda it: self._likelihood(it, request))
        raise AssertionError("the model was called before the call was committed")

    def _likelihood(self, start, request):
        """Two Runs may compact at once, and a check of quotas can hold either's call back."""
        later = self._world.store.runs[start.run_id]
        is_open = not any(
            it.seq > start.seq and it.data.get("attempt") == start.data["attempt"] for it in later
        )
        is_quoted = any(f"{start.run}/" in it.text for it in request.messages)
        return is_open and is_quoted, start.at

    def _runs_for(self, request):
        """Those that it may be from, likeliest first. A fork may have the input of its origin."""
        inputs = self._world.store.inputs
        if request.purpose == "compaction":  # which may not hold its Run's input
            yield list(inputs)
        for text in (it.text for it in reversed(request.messages) if it.role == "user"):
            is_task = re.fullmatch(r"r\d+/[\d/]+", text)
            yield [text] if is_task else [run for run, texts in inputs.items() if text in texts]
        if request.purpose == "compaction":  # nor a sub-agent's task
            yield [run for run in self._world.scenario.scripts if root_of(run) in inputs]

    def _gap_s(self):
        world = self._world
        return world.scenario.duration_s() if world.chance(0.08) else world.random.random() * 0.1

    def _odd_reply(self, request):
        faults = self._world.faults
        if request.purpose == "compaction" and faults.model_does("thinking summaries"):
            return [(ReasoningDelta(TOKEN * 300), 300), (TextDelta(TOKEN), 1)]
        is_text = request.output_schema is None and request.purpose != "planning"
        if is_text and faults.model_does("blank replies", 0.3):
            return [(TextDelta(self._world.random.choice(["", "\n"])), 1)]
        return None

    def _reply(self, request, run):
        """The parts of a reply, each with its number of tokens."""
        world, parts = self._world, []
        wordy = world.scenario.delegates and "/" in run
        for _ in range(world.random.randint(2, 4) if wordy else world.random.randint(1, 2)):
            tokens = world.random.randint(15, 50) if wordy else world.random.randint(1, 12)
            kind = ReasoningDelta if not parts and world.chance(0.2) else TextDelta
            parts.append((kind(TOKEN * tokens), tokens))
        turn = _turns_taken(request, run) or self._turns_summarised(run)
        script = world.scenario.scripts[run]
        if not request.tools or turn >= len(script):
            if request.output_schema:
                return [*parts, (TextDelta(_TYPED), len(_TYPED) // len(TOKEN))]
            return [*parts[:-1], (TextDelta(parts[-1][0].text), parts[-1][1])]
        required = {it.name: it.parameters.get("required") for it in request.tools}
        for call in script[turn]:
            # It asks even for a tool that a deploy has removed.
            first, *others = required.get(call.tool, ["name"])
            arguments = json.dumps({first: call.argument} | dict.fromkeys(others, EXPLICIT_UNIT))
            parts.append((ToolCall(f"{call.name}@{turn}", call.tool, arguments), 3))
        return parts[1:]

    def _turns_summarised(self, run):
        """A compaction may leave none of its calls. A real model reads of them in the summary."""
        own = [it for it in self._world.store.journals.get(root_of(run), ()) if it.run == run]
        if not any(it.kind == "context.compacted" for it in own):
            return 0
        return sum(it.kind == "model.completed" and bool(it.data.get("calls")) for it in own)

    def _error(self, charge, has_yielded):
        world = self._world
        retryable = world.chance(0.85)
        code = "rate_limited" if retryable else "provider_error"
        if self.pricing and retryable and world.chance(0.4):
            code = world.random.choice(["truncated_stream", "model_timeout"])
        elif not has_yielded:
            charge.input = None
        return self._fail(charge, code, retryable, world.random.choice([None, None, 0.2]))

    def _fail(self, charge, code, retryable, retry_after):
        world, retry_after = self._world, retry_after if retryable else None
        charge.error, charge.failed_at, charge.retry_after = code, world.now, retry_after
        pause = f", retry after {retry_after:.2f} s" if retry_after else ""
        subject = f"{charge.gateway.model} fails for {charge.run}"
        world.log(f"{subject} after {charge.tokens} tokens: {code}{pause}")
        return ModelError(code, "Injected.", retryable=retryable, retry_after=retry_after)


def _latest_results_size(request):
    results = takewhile(lambda it: it.role == "tool", reversed(request.messages))
    return sum(len(it.text) for it in results)


def _turns_taken(request, run):
    for message in reversed(request.messages):
        for call in message.tool_calls:
            name, _, turn = call.id.partition("@")
            if name.rpartition("/")[0] == run:
                return int(turn) + 1
    return 0
