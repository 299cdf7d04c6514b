"""Workflows: the host's own function in place of the model. See `docs/workflows.md`."""

from purra.workflow.definition import Workflow
from purra.workflow.flow import Flow

__all__ = ["Flow", "Workflow"]
