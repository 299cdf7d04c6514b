"""The table of routes."""

from purra.web import handlers, requests, views
from purra.web.ag_ui.handler import ag_ui
from purra.web.ag_ui.protocol import RunAgentInput
from purra.web.endpoints import Endpoint

_KEY = {"Idempotency-Key": "Makes the request safe to send again. Use a new one for each message."}

ENDPOINTS = (
    Endpoint(
        method="POST",
        path="/runs",
        handler=handlers.submit,
        takes=requests.Submission,
        gives=views.Accepted,
        status=202,
        headers=_KEY,
        errors=(
            "run_conflict",
            "session_busy",
            "session_conflict",
            "config_mismatch",
            "input_refused",
        ),
    ),
    Endpoint(
        method="GET",
        path="/runs",
        handler=handlers.list_runs,
        takes=requests.RunsQuery,
        gives=views.RunPage,
        errors=("unknown_run",),
    ),
    Endpoint(
        method="GET",
        path="/runs/{run_id}",
        handler=handlers.get_run,
        gives=views.Snapshot,
        errors=("unknown_run",),
    ),
    Endpoint(
        method="GET",
        path="/runs/{run_id}/events",
        handler=handlers.follow_events,
        takes=requests.EventsQuery,
        streams=True,
        headers={"Last-Event-ID": "As `after`, which it overrides."},
        errors=("unknown_run",),
    ),
    Endpoint(
        method="POST",
        path="/runs/{run_id}/calls/{call_id}",
        handler=handlers.decide,
        takes=requests.Decision,
        status=204,
        errors=(
            "forbidden",
            "unknown_run",
            "unknown_call",
            "not_pending",
            "already_decided",
            "approval_expired",
            "run_ended",
            "config_mismatch",
            "input_refused",
        ),
    ),
    Endpoint(
        method="POST",
        path="/runs/{run_id}/messages",
        handler=handlers.steer,
        takes=requests.Steering,
        status=204,
        headers=_KEY,
        errors=("unknown_run", "run_conflict", "run_ended", "config_mismatch", "input_refused"),
    ),
    Endpoint(
        method="POST",
        path="/runs/{run_id}/cancel",
        handler=handlers.cancel,
        status=204,
        errors=("forbidden", "unknown_run"),
    ),
    Endpoint(
        method="GET",
        path="/pending",
        handler=handlers.list_pending,
        takes=requests.PageQuery,
        gives=views.PendingPage,
        errors=("unknown_run",),
    ),
    Endpoint(
        method="GET",
        path="/sessions/{session:path}/messages",
        handler=handlers.get_messages,
        gives=views.History,
    ),
    Endpoint(method="POST", path="/ag-ui", handler=ag_ui, takes=RunAgentInput, streams=True),
)
