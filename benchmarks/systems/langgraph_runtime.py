"""LangGraph, as the two-node graph of its quickstart. Variants: memory, custom, sqlite, delta.

Unlike Purra:
- `memory` has no checkpointer, which is LangGraph's fastest way, so it records nothing.
- `sqlite` saves the whole state after each node, and waits for it (`durability="sync"`).
- `delta` saves only the new messages, and the whole list at every 100th update, its default.
- Both use WAL and `synchronous=FULL`, as Purra does, but deltas are never stored.
- The tool node is written by hand, with no error handling, and messages are appended without
  being matched by id. Both do less than `ToolNode` and `add_messages`.
- Deltas pass through a chat model and `stream_mode="messages"`, its way to stream tokens. In
  `custom`, its fastest way, the node writes bare strings to the stream, with no LangChain model.
"""

import operator
import os
import sys
from contextlib import asynccontextmanager
from typing import Annotated, TypedDict
from uuid import uuid4

from benchmarks.scene import TOOL_HELP, Scene

os.environ.update(
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
)

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langgraph.channels.delta import DeltaChannel
from langgraph.config import get_stream_writer
from langgraph.graph import END, START, StateGraph

USAGE = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}


class Model(BaseChatModel):
    scene: Scene

    @property
    def _llm_type(self) -> str:
        return "scripted"

    async def tool_calls(self, messages) -> list[dict]:
        last = messages[-1]
        number = await self.scene.think(last.content if last.type == "tool" else None)
        if number is None:
            return []
        return [{"id": f"call_{number}", "name": "look", "args": {"number": number}}]

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        raise NotImplementedError("The base class requires this, but only async calls are made.")

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        calls = await self.tool_calls(messages)
        text = "" if calls else "".join(self.scene.chunks)
        message = AIMessage(text, tool_calls=calls, usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
        calls = await self.tool_calls(messages)
        if not calls:
            for chunk in self.scene.chunks:
                yield ChatGenerationChunk(message=AIMessageChunk(chunk))
        last = AIMessageChunk("", tool_calls=calls, usage_metadata=USAGE, chunk_position="last")
        yield ChatGenerationChunk(message=last)


def append(messages: list, writes: list[list]) -> list:
    return messages + [message for write in writes for message in write]


def build(scene: Scene, variant: str, checkpointer):
    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(append) if variant == "delta" else operator.add]

    @tool(description=TOOL_HELP)
    async def look(number: int) -> str:
        return scene.look(number)

    model = Model(scene=scene)

    async def call_model(state: State):
        return {"messages": [await model.ainvoke(state["messages"])]}

    async def write_strings(state: State):
        calls, write = await model.tool_calls(state["messages"]), get_stream_writer()
        for chunk in (chunks := [] if calls else scene.chunks):
            write(chunk)
        return {"messages": [AIMessage("".join(chunks), tool_calls=calls)]}

    async def call_tools(state: State):
        return {"messages": [await look.ainvoke(it) for it in state["messages"][-1].tool_calls]}

    # Async, since LangGraph would send a plain function to a thread.
    async def route(state: State):
        return "tools" if state["messages"][-1].tool_calls else END

    think = write_strings if variant == "custom" else call_model
    graph = StateGraph(State).add_node("model", think).add_node("tools", call_tools)
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", route, ["tools", END])
    return graph.compile(checkpointer)


@asynccontextmanager
async def open_checkpointer(scene: Scene, variant: str):
    if variant in ("memory", "custom"):
        yield None
        return

    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(str(scene.folder / "runs.db")) as saver:
        await saver.setup()
        # The saver leaves this to the way that SQLite was compiled.
        await saver.conn.execute("PRAGMA synchronous=FULL")
        yield saver


@asynccontextmanager
async def start(scene: Scene, variant: str):
    durability = "sync" if variant in ("sqlite", "delta") else None
    async with open_checkpointer(scene, variant) as checkpointer:
        graph = build(scene, variant, checkpointer)

        async def run() -> str:
            state = {"messages": [HumanMessage("go")]}
            config = {"configurable": {"thread_id": str(uuid4())}, "recursion_limit": sys.maxsize}
            if not scene.streams:
                state = await graph.ainvoke(state, config, durability=durability)
                return state["messages"][-1].content
            if variant == "custom":
                return "".join(
                    [it async for it in graph.astream(state, config, stream_mode="custom")]
                )
            stream = graph.astream(state, config, durability=durability, stream_mode="messages")
            return "".join([it.content async for it, _ in stream if type(it) is AIMessageChunk])

        yield run
