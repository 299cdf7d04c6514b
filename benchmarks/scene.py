"""The script that every runtime's fake model follows. It needs only the standard library."""

import asyncio
import time
from dataclasses import dataclass, field
from pathlib import Path

TOOL_HELP = "Look an order up by its number."


@dataclass
class Scene:
    """A Run is `turns` calls to the tool `look(number)`, and then an answer of `deltas` chunks."""

    folder: Path
    turns: int = 0
    deltas: int = 1
    latency_s: float = 0
    streams: bool = False
    base_url: str | None = None
    # When each model call began, and how many tool calls were made.
    marks: list[float] = field(default_factory=list)
    looks: int = 0

    @property
    def chunks(self) -> list[str]:
        return ["word "] * self.deltas

    async def think(self, last_result: str | None) -> int | None:
        """Given the last tool result, if any: the number to look up next, or None to answer."""
        self.marks.append(time.perf_counter())
        if self.latency_s:
            await asyncio.sleep(self.latency_s)
        done = int(last_result.split()[1]) if last_result else 0
        return done + 1 if done < self.turns else None

    def look(self, number: int) -> str:
        """The body of the tool, which each runtime wraps in an async function."""
        self.looks += 1
        return f"order {number} has shipped"
