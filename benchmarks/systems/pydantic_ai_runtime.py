"""pydantic-ai, on its `FunctionModel`. Variants: memory, and dbos for DBOS on SQLite.

Unlike Purra:
- `memory` records nothing.
- `dbos` makes each Run a workflow, and each model call and tool call a step. It stores the result
  of a step when that ends, so deltas reach the reader before anything is stored.
- DBOS means SQLite for development, and recommends PostgreSQL for production. It leaves SQLite on
  its rollback journal; here it gets the faster WAL, with `synchronous=FULL`, as Purra has.
- When it streams, `FunctionModel` estimates the tokens of each delta, which a provider would not.
"""

import os
from contextlib import asynccontextmanager

from benchmarks.scene import TOOL_HELP, Scene

# DBOS has no admin server, and reaches its Conductor only in its cloud or when given a key.
os.environ.update(
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    OTEL_SDK_DISABLED="true",
    DBOS__CLOUD="false",
)

from pydantic_ai import (
    Agent,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RequestUsage,
    TextPart,
    TextPartDelta,
    Tool,
    ToolCallPart,
    ToolReturnPart,
    UsageLimits,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

LIMITS = UsageLimits(request_limit=None)


def script(scene: Scene) -> FunctionModel:
    async def think(messages) -> int | None:
        last = messages[-1].parts[-1]
        return await scene.think(last.content if type(last) is ToolReturnPart else None)

    async def respond(messages, info):
        number = await think(messages)
        if number is None:
            part = TextPart("".join(scene.chunks))
        else:
            part = ToolCallPart("look", f'{{"number":{number}}}', f"call_{number}")
        # Without a usage, the model would estimate one from the whole history at every call.
        return ModelResponse([part], usage=RequestUsage(input_tokens=10, output_tokens=5))

    async def stream(messages, info):
        number = await think(messages)
        if number is None:
            for chunk in scene.chunks:
                yield chunk
        else:
            yield {
                0: DeltaToolCall("look", f'{{"number":{number}}}', tool_call_id=f"call_{number}")
            }

    return FunctionModel(respond, stream_function=stream)


async def read(context, events) -> None:
    """Collect the deltas in the Run's `deps`. A handler is the way that also works in DBOS."""
    async for event in events:
        match event:
            case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                context.deps.append(text)
            case PartStartEvent(part=TextPart(content=text)):
                context.deps.append(text)


def build(scene: Scene, look, capabilities=(), handler=None):
    tools = [Tool(look, description=TOOL_HELP)]
    agent = Agent(script(scene), name="scripted", tools=tools, capabilities=capabilities)

    async def run() -> str:
        deltas = []
        result = await agent.run(
            "go", deps=deltas, usage_limits=LIMITS, event_stream_handler=handler
        )
        return "".join(deltas) if scene.streams else result.output

    return run


def set_pragmas(connection, record) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")


@asynccontextmanager
async def start(scene: Scene, variant: str):
    async def look(number: int) -> str:
        return scene.look(number)

    handler = read if scene.streams else None
    if variant == "memory":
        yield build(scene, look, handler=handler)
        return

    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": f"sqlite:///{scene.folder / 'runs.db'}",
            "db_engine_kwargs": {"pool_events": [(set_pragmas, "connect")]},
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    durability = DBOSDurability(event_stream_handler=handler)
    run = DBOS.workflow()(build(scene, DBOS.step()(look), [durability]))
    DBOS.launch()
    try:
        yield run
    finally:
        DBOS.destroy()
