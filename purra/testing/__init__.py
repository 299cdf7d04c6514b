"""For testing your own agents, stores and gateways."""

from typing import TYPE_CHECKING

from purra._lazy import on_first_use
from purra.testing.crashes import Crash, crash_points
from purra.testing.scripted import ScriptedModel, call

if TYPE_CHECKING:
    from purra.testing.gateway_suite import GatewayConformance
    from purra.testing.repository_suite import RepositoryConformance
else:  # these import pytest
    __getattr__ = on_first_use(
        __name__,
        {"GatewayConformance": "gateway_suite", "RepositoryConformance": "repository_suite"},
    )

__all__ = [
    "Crash",
    "GatewayConformance",
    "RepositoryConformance",
    "ScriptedModel",
    "call",
    "crash_points",
]
