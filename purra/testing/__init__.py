"""Helpers for testing your own agents, repositories and gateways. See `docs/testing.md`."""

from typing import TYPE_CHECKING

from purra.process.lazy import on_first_use
from purra.testing.clock import Clock
from purra.testing.crashes import Crash, crash_points
from purra.testing.playback import Difference, replay
from purra.testing.scripted import ScriptedModel, call

if TYPE_CHECKING:
    from purra.testing.gateway_suite import GatewayConformance as GatewayConformance
    from purra.testing.gateway_suite import Scene as Scene
    from purra.testing.gateway_suite import Stage as Stage
    from purra.testing.repository_suite import LabelConformance as LabelConformance
    from purra.testing.repository_suite import PriorityConformance as PriorityConformance
    from purra.testing.repository_suite import PruningConformance as PruningConformance
    from purra.testing.repository_suite import QueueConformance as QueueConformance
    from purra.testing.repository_suite import QuotaConformance as QuotaConformance
    from purra.testing.repository_suite import RepositoryConformance as RepositoryConformance
    from purra.testing.repository_suite import TimerConformance as TimerConformance
else:  # these import pytest, so `import *` leaves them out
    __getattr__ = on_first_use(
        __name__,
        {
            "GatewayConformance": "gateway_suite",
            "LabelConformance": "repository_suite",
            "PriorityConformance": "repository_suite",
            "PruningConformance": "repository_suite",
            "QueueConformance": "repository_suite",
            "QuotaConformance": "repository_suite",
            "RepositoryConformance": "repository_suite",
            "Scene": "gateway_suite",
            "Stage": "gateway_suite",
            "TimerConformance": "repository_suite",
        },
    )

__all__ = ["Clock", "Crash", "Difference", "ScriptedModel", "call", "crash_points", "replay"]
