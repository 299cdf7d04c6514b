"""A durable asyncio runtime for LLM agents."""

import logging
from typing import TYPE_CHECKING

from purra.agent import Agent
from purra.context.providers import Context, ContextRequest
from purra.core.journal.events import Event
from purra.core.values.budgets import Budgets, RunUsage
from purra.core.values.config import PlanningMode, Policy, Presentation
from purra.core.values.errors import (
    ModelError,
    PurraError,
    Refused,
    RunCanceled,
    RunFailed,
    ToolError,
)
from purra.core.values.later import Later, Sleep
from purra.core.values.limits import Limits, Retries
from purra.core.values.messages import File, Image, Message, ToolCall
from purra.core.values.model import (
    Finish,
    ModelCapabilities,
    ModelRequest,
    ReasoningDelta,
    TextDelta,
    ToolSpec,
    Usage,
)
from purra.core.values.pending import Pending
from purra.core.values.plans import Plan, PlanStep
from purra.core.values.prices import Price
from purra.core.values.quotas import Charge, Quota, QuotaUsage
from purra.core.values.snapshot import (
    Happened,
    NotHappened,
    RunInfo,
    RunResult,
    RunSnapshot,
    SessionMessage,
    Status,
    Stranded,
    Undone,
)
from purra.core.values.verdicts import Allow, Ask, Deny
from purra.hooks import Hooks, RunContext, Setup
from purra.models.gateway import ModelGateway
from purra.planning.model_planner import ModelWorkPlanner
from purra.planning.protocol import Planner, PlanRequest, Tasks
from purra.process.lazy import on_first_use
from purra.repositories.memory import MemoryRepository
from purra.repositories.protocol import RunRepository
from purra.run import Run, Session
from purra.tools.base import Tool
from purra.tools.context import ToolContext
from purra.tools.function import tool
from purra.tools.retriever import Document, RetrieverTool

if TYPE_CHECKING:
    from purra.repositories.postgres import PostgresRepository as PostgresRepository
    from purra.repositories.sqlite import SqliteRepository
    from purra.workflow import Flow, Workflow
else:
    __getattr__ = on_first_use(
        __name__,
        {
            "PostgresRepository": "repositories.postgres",
            "SqliteRepository": "repositories.sqlite",
            "Flow": "workflow",
            "Workflow": "workflow",
        },
    )

logging.getLogger("purra").addHandler(logging.NullHandler())

# PostgresRepository is left out, or `import *` would need its extra.
__all__ = [
    "Agent",
    "Allow",
    "Ask",
    "Budgets",
    "Charge",
    "Context",
    "ContextRequest",
    "Deny",
    "Document",
    "Event",
    "File",
    "Finish",
    "Flow",
    "Happened",
    "Hooks",
    "Image",
    "Later",
    "Limits",
    "MemoryRepository",
    "Message",
    "ModelCapabilities",
    "ModelError",
    "ModelGateway",
    "ModelRequest",
    "ModelWorkPlanner",
    "NotHappened",
    "Pending",
    "Plan",
    "PlanRequest",
    "PlanStep",
    "Planner",
    "PlanningMode",
    "Policy",
    "Presentation",
    "Price",
    "PurraError",
    "Quota",
    "QuotaUsage",
    "ReasoningDelta",
    "Refused",
    "Retries",
    "RetrieverTool",
    "Run",
    "RunCanceled",
    "RunContext",
    "RunFailed",
    "RunInfo",
    "RunRepository",
    "RunResult",
    "RunSnapshot",
    "RunUsage",
    "Session",
    "SessionMessage",
    "Setup",
    "Sleep",
    "SqliteRepository",
    "Status",
    "Stranded",
    "Tasks",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolSpec",
    "Undone",
    "Usage",
    "Workflow",
    "tool",
]
