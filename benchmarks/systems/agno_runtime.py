"""Agno, through `Agent.arun`. Variant: memory.

Unlike Purra, it records no events: with no `db`, its fastest setting, nothing of a Run is kept
but the value returned. A stream carries content only (`stream_events` is off, as by default), and
cannot be read again.
"""

import os

os.environ["AGNO_TELEMETRY"] = "false"

from contextlib import asynccontextmanager

from agno.agent import Agent
from agno.metrics import MessageMetrics
from agno.models.base import Model
from agno.models.response import ModelResponse
from agno.run.agent import RunContentEvent

from benchmarks.scene import Scene


class Scripted(Model):
    def __init__(self, scene: Scene) -> None:
        super().__init__(id="scripted", name="scripted", provider="scripted")
        self.scene = scene

    async def tool_calls(self, messages) -> list[dict]:
        last = messages[-1]
        number = await self.scene.think(last.content if last.role == "tool" else None)
        if number is None:
            return []
        function = {"name": "look", "arguments": f'{{"number":{number}}}'}
        return [{"id": f"call_{number}", "type": "function", "function": function}]

    async def ainvoke(self, messages, **_) -> ModelResponse:
        calls = await self.tool_calls(messages)
        text = None if calls else "".join(self.scene.chunks)
        usage = MessageMetrics(input_tokens=10, output_tokens=5, total_tokens=15)
        return ModelResponse(role="assistant", content=text, tool_calls=calls, response_usage=usage)

    async def ainvoke_stream(self, messages, **_):
        calls = await self.tool_calls(messages)
        if not calls:
            for chunk in self.scene.chunks:
                yield ModelResponse(content=chunk)
        usage = MessageMetrics(input_tokens=10, output_tokens=5, total_tokens=15)
        yield ModelResponse(tool_calls=calls, response_usage=usage)

    # Abstract in Agno, and not reached by `arun` on a model with no wire format.
    invoke = invoke_stream = _parse_provider_response = _parse_provider_response_delta = None


@asynccontextmanager
async def start(scene: Scene, variant: str):
    async def look(number: int) -> str:
        """Look an order up by its number."""
        return scene.look(number)

    agent = Agent(model=Scripted(scene), tools=[look], telemetry=False)

    async def run() -> str:
        if not scene.streams:
            return (await agent.arun("go")).content
        events = agent.arun("go", stream=True)
        return "".join(
            [e.content async for e in events if type(e) is RunContentEvent and e.content]
        )

    yield run
