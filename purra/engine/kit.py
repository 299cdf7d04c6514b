"""An Agent's live objects, beside the description of them that its Runs store."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from purra.core import config
from purra.core.config import AgentSpec
from purra.core.state import Tree
from purra.models.gateway import ModelGateway
from purra.tools.base import Tool
from purra.tools.shapes import Shape


@dataclass(frozen=True)
class Kit:
    spec: AgentSpec
    model: ModelGateway
    tools: dict[str, Tool]
    deps: Any
    output: Shape | None

    @cached_property
    def requirements(self) -> dict[str, object]:
        return config.requirements(self.spec)

    @cached_property
    def digest(self) -> str:
        return config.digest(self.requirements)

    def check_can_drive(self, tree: Tree) -> None:
        config.check_resumable(tree.id, config.requirements(tree.root.agent), self.requirements)
