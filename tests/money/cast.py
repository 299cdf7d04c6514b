"""The agents, models and messages of one seed of `trees.py`."""

import asyncio
import json
import math
from dataclasses import dataclass
from decimal import Decimal

from purra import (
    Agent,
    Budgets,
    Context,
    File,
    Hooks,
    Image,
    Limits,
    Message,
    ModelError,
    ModelWorkPlanner,
    Quota,
    Refused,
    Retries,
    Setup,
    ToolError,
    tool,
)
from purra.models import Fallback
from purra.testing import call
from tests.money.provider import Provider, Reply, Tariff, Tokenizer

PHRASES = "plain words ", "価格は上限を超えない", "🧾💸", "ñé,ß:", '"\\\n', "1,2,3,"
IMAGE_TOKENS = 600


@dataclass
class Verdict:
    """A typed output, whose schema is large enough to matter."""

    summary: str
    scores: list[int]
    caveats: dict[str, str] | None = None


async def yield_to_loop(times):
    for _ in range(times):
        await asyncio.sleep(0)


class Cast:
    """`unit` is about the price of a small call, by which to choose ceilings."""

    def __init__(self, rng):
        self.rng, self.bill, self.providers, self.asked = rng, [], [], 0
        # Awaited as each call reaches a provider.
        self.on_call = None
        self.limits = Limits(
            overhead_tokens=rng.choice([0, 0, 200, 1024]),
            image_tokens=IMAGE_TOKENS,
            reserved_tokens=rng.choice([800, 3000, 16_384, 16_384]),
            tree_depth=3,
            crashes=50,
        )
        self._greed, self._fault_rate = rng.choice([0, 0.1, 0.5]), rng.choice([0, 0, 0.1, 0.2])
        self._cuts_off, self._stamina = self.chance(0.5), rng.choice([0.5, 0.75, 0.9])
        self._base = Decimal(rng.choice(["0.037", "0.15", "1.25", "3", "15"]))
        self.unit = self._base * 3000 / 1_000_000
        self._roles = {name: self._role(name) for name in ("lower", "upper", "root")}

    def chance(self, share):
        return self.rng.random() < share

    def amount(self, least, most):
        """From `least` to `most` units, evenly on a logarithmic scale."""
        units = math.exp(self.rng.uniform(math.log(least), math.log(most)))
        return self.unit * Decimal(f"{units:.4f}")

    def text(self):
        return self.rng.choice(PHRASES) * self.rng.choice([1, 1, 3, 10, 40])

    def content(self):
        if not self.chance(0.2):
            return self.text()
        data = self.text().encode()
        attachments = (
            Image(b"\x89PNG"),
            File(b"%PDF" + data, "application/pdf"),
            File(data, "text/plain", name="notes.txt"),
            File(data, "text/csv; charset=cp1252", name="export.csv"),
            File(b"\xff" * len(data), "text/plain", name="damaged.txt"),
        )
        return [self.text(), *self.rng.choices(attachments, k=self.rng.randint(1, 2))]

    def message(self):
        return [Message("user", self.content())]

    def change_prices(self):
        for provider in self.providers:
            provider.change_tariff(provider.tariff.times(self.rng.choice([Decimal("0.5"), 2, 5])))

    def agent(self, repository):
        """The root Agent, as a new process builds it."""

        @tool(policy="read")
        async def look(task: str, marks: list[int]):
            """Look something up. 何かを調べる。"""
            await yield_to_loop(self.rng.randrange(3))
            if self.chance(0.1):
                raise ToolError(self.text())
            return self.content()

        @tool(policy="read")
        async def count(task: str, marks: list[int]):
            return self.text()

        tools = [look, count]
        for name, (gateways, cap, options) in self._roles.items():
            model = Fallback(*gateways) if gateways[1:] else gateways[0]
            agent = Agent(model, name=name, tools=tools, repository=repository, **options)
            tools = [*tools, agent.as_tool(budgets=cap)]
        return agent

    def cap_of(self, name):
        cap = self._roles[name][1]
        return cap and cap.max_cost

    def _role(self, name):
        rng, hooks = self.rng, {}
        if self.chance(0.25):
            model = self._provider(f"{name} own") if self.chance(0.7) else None
            quotas = [Quota("tenant", per="month", cost=10**9)] if self.chance(0.5) else []
            setup = Setup(model, self.text() if self.chance(0.5) else None, quotas=quotas)
            hooks["setup"] = lambda ctx: setup
        if self.chance(0.15):
            hooks["on_output"] = self._check_output
        options = {
            "instructions": self.text() if self.chance(0.7) else None,
            "output_type": Verdict if self.chance(0.2) else None,
            "response_presentation": rng.choice(["direct", "model_live"]),
            "planner_factory": ModelWorkPlanner if self.chance(0.3) else None,
            "context": Context(providers=[lambda request: self.text()] * self.chance(0.3)),
            "retries": Retries(backoff_s=0),
            "limits": self.limits,
            "hooks": Hooks(**hooks),
        }
        gateways = [self._provider(f"{name} {it}") for it in range(rng.choice([1, 1, 2, 3]))]
        cap = Budgets(None, max_cost=self.amount(2, 40)) if self.chance(0.3) else None
        return gateways, cap, options

    def _check_output(self, ctx, output):
        if self.chance(0.3):
            raise Refused(self.text())

    def _provider(self, name):
        rng = self.rng
        sizes = sorted(rng.sample(range(500, 8000), rng.choice([0, 1, 1, 2])))
        first = self._tariff()
        tiers = tuple((it, first.times(rng.choice([Decimal("0.5"), 2, 2, 4]))) for it in sizes)
        tariff = Tariff(first.input, first.output, first.cached, first.written, tiers)
        tokenizer = Tokenizer(
            bytes_per_token=rng.choice([1, 1, 1, 4]),
            hidden_prompt=self.limits.overhead_tokens,
            image=IMAGE_TOKENS,
        )
        window = rng.choice([None, None, 5000, 8000, 200_000])
        provider = Provider(
            name, tariff, self._think, self.bill, tokenizer=tokenizer, window=window
        )
        self.providers.append(provider)
        return provider

    def _tariff(self):
        input = self._base * self.rng.choice([Decimal("0.3"), 1, 1, 3])
        output = input * self.rng.choice([0, 1, 4, 5, 8])
        cached, written = self.rng.choice([(0, 0), ("0.5", 0), ("0.1", "1.25"), ("0.1", "2")])
        cache = (str(input * Decimal(it)) if it else None for it in (cached, written))
        return Tariff(str(input), str(output), *cache)

    async def _think(self, request):
        rng = self.rng
        self.asked += 1
        if self.on_call:
            await self.on_call()
        await yield_to_loop(rng.randrange(4))
        reply = Reply(*self._say(request))
        reply.reasoning = math.inf if self.chance(self._greed) else rng.choice([0, 0, 50, 400])
        if self.chance(0.3):
            reply.state = {"signature": self.text(), "blocks": [1] * rng.choice([0, 100])}
        if self.chance(self._fault_rate):
            self._spoil(reply)
        return reply

    def _spoil(self, reply):
        if self._cuts_off and self.chance(0.5):
            code = self.rng.choice(["truncated_stream", "model_timeout", "provider_error"])
            reply.fault = ModelError(code, "Cut off.", retryable=True)
        elif self.chance(0.85):
            reply.refusal = ModelError("rate_limited", "Busy.", retryable=True)
        else:
            reply.refusal = ModelError(
                self.rng.choice(["invalid_request", "quota_exceeded"]), "No."
            )

    def _say(self, request):
        """The text and the tool calls of a reply."""
        rng = self.rng
        if request.purpose == "planning":
            return self._plan(request) if self.chance(0.85) else "No plan.", ()
        if request.tools and self.chance(self._stamina):
            names = [it.name for it in rng.choices(request.tools, k=rng.choice([1, 1, 2, 3]))]
            return self.text() * self.chance(0.5), tuple(map(self._call, names))
        if self.chance(0.1):
            return "", ()
        if request.output_schema and self.chance(0.6):
            return json.dumps({"summary": self.text(), "scores": [1]}, ensure_ascii=False), ()
        return self.text(), ()

    def _call(self, name):
        if name in ("look", "count"):
            return call(name, task=self.text(), marks=[1] * self.rng.choice([0, 3, 100]))
        return call(name, task=self.text()) if name in self._roles else call(name)

    def _plan(self, request):
        step = request.output_schema["properties"]["steps"]["items"]
        names = step["properties"]["tools"]["items"].get("enum", [])
        steps = [
            {"id": f"{self.asked}.{it}", "goal": self.text(), "tools": self.rng.sample(names, 2)}
            for it in range(self.rng.randint(1, 3))
        ]
        return json.dumps({"notes": [], "steps": steps}, ensure_ascii=False)
