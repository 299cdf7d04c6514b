import json
import os
import socket
import sys
from pathlib import Path

from purra.core.values.messages import ToolCall
from purra.tools import McpTools
from tests.support import agent_of

HERE = Path(__file__).parent


def listed(name, **properties):
    schema = {"type": "object", **({"properties": properties} if properties else {})}
    return {"name": name, "inputSchema": schema, "annotations": {"readOnlyHint": True}}


def page(*tools, **more):
    return {"result": {"tools": tools, **more}}


def said(text, **more):
    return {"result": {"content": [{"type": "text", "text": text}], **more}}


class Script:
    """What `server.py` is to do, and what it has done."""

    def __init__(self, folder):
        self.path = folder / "script.json"
        self.args = ["-IS", HERE / "server.py", self.path]  # -S starts faster
        self._plan = {}
        self.set(pages={"": page(listed("act"))}, reply=said("done"))

    def set(self, **changes):
        self._plan |= changes
        self.path.write_text(json.dumps(self._plan))

    def tools(self, policy="read", **options):
        return McpTools.stdio(sys.executable, self.args, **{"policies": {"act": policy}} | options)

    @property
    def calls(self):
        log = self.path.with_suffix(".calls")
        return [*map(json.loads, log.read_text().splitlines())] if log.exists() else []

    @property
    def pid(self):
        return int(self.path.with_suffix(".pid").read_text())


async def use(tools, name="act", /, **arguments):
    """What the model reads when it calls this tool."""
    async with agent_of([ToolCall("", name, json.dumps(arguments)), "ok"], *tools) as agent:
        return (await agent.invoke("go")).messages[2]


def is_gone(pid):
    try:
        os.kill(pid, 0)
        # In a container with no init, an orphan that has died is never reaped.
        return sys.platform == "linux" and ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
