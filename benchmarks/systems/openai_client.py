"""The official `openai` client. Variants: http, and aiohttp, its docs' advice for concurrency."""

from contextlib import asynccontextmanager

from openai import AsyncOpenAI, DefaultAioHttpClient

from benchmarks.scene import Scene


@asynccontextmanager
async def start(scene: Scene, variant: str):
    backend = DefaultAioHttpClient() if variant == "aiohttp" else None
    async with AsyncOpenAI(
        base_url=scene.base_url, api_key="unused", http_client=backend
    ) as client:

        async def call() -> str:
            stream = await client.chat.completions.create(
                model="scripted",
                messages=[{"role": "user", "content": "go"}],
                stream=True,
                stream_options={"include_usage": True},
            )
            return "".join([it.choices[0].delta.content or "" async for it in stream if it.choices])

        yield call
