"""Purra, through its public API. Variants: memory, sqlite, and http for its gateway alone."""

from contextlib import asynccontextmanager

import purra
from benchmarks.scene import Scene
from purra import Agent, Budgets, Finish, ModelCapabilities, TextDelta, ToolCall, Usage, tool

BUDGETS = Budgets(None, max_model_calls=None)


class Model:
    capabilities = ModelCapabilities("scripted")

    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    async def stream(self, request):
        last = request.messages[-1]
        number = await self.scene.think(last.text if last.role == "tool" else None)
        if number is None:
            for chunk in self.scene.chunks:
                yield TextDelta(chunk)
        else:
            yield ToolCall(f"call_{number}", "look", f'{{"number":{number}}}')
        usage = Usage(input_tokens=10, generation_tokens=5)
        yield Finish("stop" if number is None else "tool_calls", usage=usage)


def build(scene: Scene, repository, model=None) -> Agent:
    @tool(policy="read")
    async def look(number: int) -> str:
        """Look an order up by its number."""
        return scene.look(number)

    return Agent(
        model or Model(scene),
        tools=[look],
        repository=repository,
        budgets=BUDGETS,
        response_presentation="direct",
    )


@asynccontextmanager
async def start(scene: Scene, variant: str):
    if variant == "http":
        from purra.models import OpenAIChat

        async with OpenAIChat("scripted", base_url=scene.base_url, api_key="unused") as model:
            request = purra.ModelRequest([purra.Message("user", "go")])

            async def call() -> str:
                return "".join(
                    [it.text async for it in model.stream(request) if type(it) is TextDelta]
                )

            yield call
        return

    durable = variant == "sqlite"
    store = (
        purra.SqliteRepository(scene.folder / "runs.db") if durable else purra.MemoryRepository()
    )
    async with store, build(scene, store) as agent:

        async def run() -> str:
            handle = await agent.submit("go")
            if not scene.streams:
                return (await handle.result()).output
            return "".join(
                [e.payload.text async for e in handle.events() if e.kind == "output.delta"]
            )

        yield run
