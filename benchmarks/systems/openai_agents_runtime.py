"""The OpenAI Agents SDK, through `Runner.run` and `Runner.run_streamed`. Variant: memory.

Unlike Purra, it records no events: with no session, its fastest setting, nothing of a Run is kept
but the value returned, and a stream cannot be read again. Its models speak in the `openai`
package's types, so its times include making one of those for each delta.
"""

import os

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "true"

from contextlib import asynccontextmanager

from agents import Agent, Model, ModelResponse, RunConfig, Runner, Usage, function_tool
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseTextDeltaEvent,
)

from benchmarks.scene import Scene

DELTA = "response.output_text.delta"


class Scripted(Model):
    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    async def reply(self, items: list[dict]) -> ResponseFunctionToolCall | ResponseOutputMessage:
        number = await self.scene.think(items[-1].get("output"))
        if number is not None:
            arguments = f'{{"number":{number}}}'
            return ResponseFunctionToolCall(
                type="function_call", call_id=f"call_{number}", name="look", arguments=arguments
            )
        answer = "".join(self.scene.chunks)
        text = ResponseOutputText(type="output_text", text=answer, annotations=[])
        return ResponseOutputMessage(
            type="message", id="answer", role="assistant", status="completed", content=[text]
        )

    async def get_response(self, system_instructions, input, *_, **__) -> ModelResponse:
        usage = Usage(requests=1, input_tokens=10, output_tokens=5, total_tokens=15)
        return ModelResponse(output=[await self.reply(input)], usage=usage, response_id=None)

    async def stream_response(self, system_instructions, input, *_, **__):
        item = await self.reply(input)
        chunks = self.scene.chunks if item.type == "message" else []
        place = {"item_id": item.id, "output_index": 0, "content_index": 0, "logprobs": []}
        for index, chunk in enumerate(chunks):
            yield ResponseTextDeltaEvent(type=DELTA, delta=chunk, sequence_number=index, **place)
        response = Response.model_construct(id="response", status="completed", output=[item])
        yield ResponseCompletedEvent(
            type="response.completed", response=response, sequence_number=len(chunks)
        )


@asynccontextmanager
async def start(scene: Scene, variant: str):
    @function_tool
    async def look(number: int) -> str:
        """Look an order up by its number."""
        return scene.look(number)

    agent = Agent(name="scripted", model=Scripted(scene), tools=[look])
    options = {"max_turns": None, "run_config": RunConfig(tracing_disabled=True)}

    async def run() -> str:
        if not scene.streams:
            return (await Runner.run(agent, "go", **options)).final_output
        deltas = [
            event.data.delta
            async for event in Runner.run_streamed(agent, "go", **options).stream_events()
            if event.type == "raw_response_event" and event.data.type == DELTA
        ]
        return "".join(deltas)

    yield run
