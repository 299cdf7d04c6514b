"""The project template that `ar init` writes: an agent, its handler and its spec."""

import json
import re
from pathlib import Path

from purra.core.values.errors import PurraError, invalid
from purra.faas.names import latest_urn

# Through the Responses API, since on Chat Completions it takes tools only with reasoning off.
MODEL = "openai-responses:gpt-6-luna"

_AGENT = '''"""An agent that looks orders up and, once a person approves, refunds them."""

import os
from pathlib import Path

from purra import Agent, Budgets, Retries, ToolError, tool
from purra.models import from_name
from purra.repositories import open_repository

HERE = Path(__file__).parent
ORDERS = {"A1001": "kettle", "A1002": "teapot"}
REFUNDS = HERE / "refunds.txt"


def status_of(order_id: str) -> str:
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    refunded = REFUNDS.read_text().split() if REFUNDS.exists() else []
    return "refunded" if order_id in refunded else "shipped"


@tool(policy="read")
def lookup_order(order_id: str) -> dict[str, str]:
    """Look up the status of an order."""
    status = status_of(order_id)
    return {"order_id": order_id, "item": ORDERS[order_id], "status": status}


# Idempotent, since a second try changes nothing: after a crash it is simply run again.
@tool(policy="confirm", idempotent=True)
def refund_order(order_id: str) -> dict[str, str]:
    """Refund an order: give the customer their money back."""
    if status_of(order_id) != "refunded":
        with REFUNDS.open("a") as refunds:
            print(order_id, file=refunds)
    return {"order_id": order_id, "status": "refunded"}


agent = Agent(
    from_name(os.environ.get("PURRA_MODEL") or "<model>"),
    name="<name>",
    instructions="You are a support agent. Use the tools to look up orders or refund orders.",
    tools=[lookup_order, refund_order],
    # Conversations and approvals outlive the process. Instances on several machines need a
    # repository that they can all reach.
    repository=open_repository(os.environ.get("PURRA_DB") or HERE / "runs.db"),
    budgets=Budgets(max_run_generation_tokens=4096, max_model_calls=10),
    # After you change the model or the tools, go on with the Runs that began before.
    on_change="adopt",
    # If the model cannot be reached, sleep and try again, for up to an hour. A wrong URL looks the
    # same as an outage: `ar runs list` says why a Run sleeps.
    retries=Retries(patience_s=3600),
)
'''

_HANDLER = '''"""The function's entry file. The platform loads it by path: keep state elsewhere."""

from agent import agent

import purra.faas

handler = purra.faas.handler(agent)
'''


def write_project(folder: Path) -> str:
    """Write the files, none of which may exist, and return the function's URN."""
    name = folder.resolve().name
    if not re.fullmatch(r"(?!-)[A-Za-z0-9.-]{1,128}(?<!-)", name):
        raise invalid(
            f"{name!r:.140} cannot name a function. "
            "Use up to 128 ASCII letters, digits, dots and inner hyphens, as in my-agent."
        )
    spec = {
        "name": f"0@agents@{name}",
        "runtime": "python3.11",
        "handler": "handler.handler",
        "kind": "faas",
        "cpu": 600,
        "memory": 512,
        "timeout": 600,
        "storageType": "local",
        "codePath": str(folder.resolve()),
        "enableSessionCtx": True,
    }
    files = {
        folder / "agent.py": _AGENT.replace("<name>", name).replace("<model>", MODEL),
        folder / "handler.py": _HANDLER,
        folder / "spec.json": json.dumps(spec, indent=2) + "\n",
    }
    _write_all(folder, files)
    return latest_urn(str(spec["name"]))


def _write_all(folder: Path, files: dict[Path, str]) -> None:
    written: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as file:
                written.append(path)
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        if isinstance(error, FileExistsError):
            message = f"{error.filename} exists, so nothing was written. Choose another name."
            raise invalid(message) from None
        raise PurraError("write_failed", f"Cannot write in {folder}: {error}.") from None
