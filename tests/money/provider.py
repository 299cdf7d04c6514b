"""A fake provider that keeps its own bill. None of its counting or its arithmetic is Purra's."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction

from purra import (
    File,
    Finish,
    Image,
    ModelCapabilities,
    ModelError,
    Price,
    ReasoningDelta,
    TextDelta,
    ToolCall,
    Usage,
)


@dataclass(frozen=True)
class Tariff:
    """The prices of a million tokens, as strings. `tiers` has pairs of a size and a `Tariff`."""

    input: str
    output: str
    cached: str | None = None
    written: str | None = None
    tiers: tuple = ()

    def as_price(self):
        tiers = {above: it.as_price() for above, it in self.tiers}
        cache = {"cached_input": self.cached, "cache_write": self.written}
        return Price(self.input, self.output, tiers=tiers, **cache)

    def times(self, factor):
        names = "input", "output", "cached", "written"
        prices = {it: str(Decimal(old) * factor) for it in names if (old := getattr(self, it))}
        return replace(self, **prices, tiers=tuple((n, it.times(factor)) for n, it in self.tiers))

    def at(self, input_tokens):
        return next((it for above, it in self.tiers[::-1] if input_tokens > above), self)

    def charge(self, usage):
        tier, read, written = self.at(usage.input_tokens), *_cache_tokens(usage)
        items = (
            (usage.input_tokens - read - written, tier.input),
            (read, tier.cached or tier.input),
            (written, tier.written or tier.input),
            (usage.generation_tokens, tier.output),
        )
        return sum(count * Fraction(price) for count, price in items) / 1_000_000


def _cache_tokens(usage):
    return usage.cached_input_tokens or 0, usage.cache_write_tokens or 0


@dataclass(frozen=True)
class Tokenizer:
    """The defaults are the densest that `docs/money.md` allows for."""

    bytes_per_token: float = 1
    markers: int = 32
    hidden_prompt: int = 1024
    image: int = 12_000

    def of_text(self, text):
        return math.ceil(len(text.encode()) / self.bytes_per_token)

    def of_json(self, value):
        return self.of_text(json.dumps(value, ensure_ascii=False)) if value else 0

    def of_preamble(self, request):
        tools = [
            {"name": it.name, "description": it.description, "parameters": it.parameters}
            for it in (*request.tools, *request.withheld_tools)
        ]
        return self.hidden_prompt + self.of_json(tools) + self.of_json(request.output_schema)

    def of_message(self, message):
        parts = [message.content] if isinstance(message.content, str) else message.content
        count = sum(self.markers + self._of_part(it) for it in parts or [""])
        count += self.of_text(message.tool_call_id or "") + self.of_json(message.provider_state)
        for call in message.tool_calls:  # a chat template parses the arguments, and prints them
            count += self.markers + self.of_text(call.id + call.name)
            count += self.of_json(json.loads(call.arguments))
        return count

    def _of_part(self, part):
        if isinstance(part, Image):
            return self.image
        if not isinstance(part, File):
            return self.of_text(part)
        if not part.media_type.startswith("text/"):
            return self.image + len(part.data)
        charset = re.search(r"charset=(\S+)", part.media_type)
        text = part.data.decode(charset[1] if charset else "utf-8", "replace")
        label = f"The file {part.name} of type {part.media_type}"
        return self.of_text(f"({label} begins.)\n{text}\n(The file ends.)")


@dataclass
class Reply:
    """What the model would say. Its unseen `reasoning` takes at most the room that is left."""

    text: str = ""
    calls: tuple = ()
    reasoning: float = 0
    state: object = None
    # It is raised before the provider has done any work, or else after it has done all of it.
    refusal: Exception | None = None
    fault: Exception | None = None


@dataclass
class Item:
    """A line of the bill."""

    request: object = field(repr=False)
    usage: Usage
    amount: Fraction
    is_in_a_tier: bool
    was_delivered: bool = False


class Provider:
    """A gateway. It bills a call in full once it has accepted it, even if nobody reads the end."""

    def __init__(self, name, tariff, think, bill, *, tokenizer=None, window=None):
        self.tariff, self.bill, self._think = tariff, bill, think
        self._tokenizer, self._cache = tokenizer or Tokenizer(), set()
        self._counts = {}  # by the hash of a prefix, which saves counting it again for each call
        self.capabilities = ModelCapabilities(
            name,
            context_window=window,
            structured_output=True,
            images=True,
            files=True,
            price=tariff.as_price(),
        )

    def change_tariff(self, tariff):
        self.tariff = tariff
        self.capabilities = replace(self.capabilities, price=tariff.as_price())

    async def stream(self, request):
        blocks = self._blocks(request)
        size, limit = sum(count for _, count in blocks), request.max_generation_tokens
        if size > (self.capabilities.context_window or math.inf):
            raise ModelError("context_exceeded", "The prompt is too long.")
        reply = await self._think(request)
        if reply.refusal:
            raise reply.refusal
        said = self._tokenizer.of_text(reply.text + "".join(it.arguments for it in reply.calls))
        generated = min(said + reply.reasoning, limit)
        usage = Usage(
            input_tokens=size,
            generation_tokens=generated,
            reasoning_tokens=max(0, generated - said),
            **self._use_cache(blocks),
        )
        item = Item(request, usage, self.tariff.charge(usage), self.tariff.at(size) != self.tariff)
        self.bill.append(item)
        if generated > said:
            yield ReasoningDelta("Hm.")
        yield TextDelta(reply.text[:limit])
        if reply.fault:
            raise reply.fault
        for call in reply.calls if said <= limit else ():
            yield ToolCall(f"call_{len(self.bill)}", call.name, call.arguments)
        item.was_delivered = True
        reason = "length" if said > limit else "tool_calls" if reply.calls else "stop"
        yield Finish(
            reason, usage=usage, applied_max_generation_tokens=limit, provider_state=reply.state
        )

    def _blocks(self, request):
        """Each part of the prompt, as a hash of everything up to its end, and its own tokens."""
        key = hash(repr([*request.tools, *request.withheld_tools, request.output_schema]))
        blocks = [(key, self._tokenizer.of_preamble(request))]
        for it in request.messages:
            state = repr(it.provider_state)
            key = hash((key, it.role, it.content, it.tool_calls, it.tool_call_id, state))
            if key not in self._counts:
                self._counts[key] = self._tokenizer.of_message(it)
            blocks.append((key, self._counts[key]))
        return blocks

    def _use_cache(self, blocks):
        if self.tariff.cached is None:
            return {}
        read = sum(count for key, count in blocks if key in self._cache)
        written = sum(count for key, count in blocks if key not in self._cache)
        self._cache.update(key for key, _ in blocks)
        return {
            "cached_input_tokens": read,
            "cache_write_tokens": written if self.tariff.written else None,
        }


def total(bill):
    return sum((it.amount for it in bill), Fraction())
