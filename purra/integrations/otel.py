"""OpenTelemetry spans for Runs, model calls, tools and steps, after the GenAI conventions."""

from contextvars import Context, copy_context
from typing import Any, NamedTuple, cast

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.workflow_events import StepResult, WorkflowResumed
from purra.core.machine import waits
from purra.core.machine.agent_loop import requests
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.machine.state import Call, RunState, Tree
from purra.core.machine.workflow.state import WorkflowState
from purra.core.values.messages import Message, ToolCall
from purra.engine import tracing
from purra.integrations.otel_attributes import (
    of_input,
    of_model,
    of_output,
    of_usage,
    of_workflow_output,
)
from purra.process.extras import extra

with extra("otel"):
    from opentelemetry import context, trace
    from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

__all__ = ["instrument", "uninstrument"]

_W3C = TraceContextTextMapPropagator()
# The events that announce a call of a hook, or of a workflow's function.
_HOST_CODE = (
    WorkflowResumed,
    private.SetupStarted,
    private.InputChecking,
    private.ToolReviewing,
    private.ToolFiltering,
    private.OutputChecking,
    private.PendingNotifying,
)


def instrument(*, tracer_provider: TracerProvider | None = None, content: bool = False) -> None:
    """Turn on OpenTelemetry tracing for the Runs that this process executes.

    It needs the extra `otel`. `tracer_provider` defaults to the global one. Spans include messages,
    tool arguments and results only with `content=True`. See `docs/tracing.md`.
    """
    tracing.tracer = _Tracer(trace.get_tracer("purra", tracer_provider=tracer_provider), content)


def uninstrument() -> None:
    """Turn tracing off for the Runs that start or resume after this call."""
    tracing.tracer = None


class _Tracer:
    def __init__(self, tracer: trace.Tracer, content: bool) -> None:
        self._tracer, self._content = tracer, content

    def submitted(self, agent: str) -> str | None:
        carrier: dict[str, str] = {}
        with self._tracer.start_as_current_span(f"submit {agent}", kind=SpanKind.PRODUCER):
            _W3C.inject(carrier)
        return carrier.get("traceparent")

    def trace(self) -> "_Trace":
        return _Trace(self._tracer, self._content)


class _Open(NamedTuple):
    span: Span
    run_id: str


class _Trace:
    def __init__(self, tracer: trace.Tracer, content: bool) -> None:
        self._tracer, self._content = tracer, content
        # By the id of a Run, a call or a step, or by a model call's attempt.
        self._open: dict[str | int, _Open] = {}
        # The id of the latest `flow.undo` to have had a span. They run one at a time.
        self._undo_id = ""
        self._tree: Tree | None = None

    def observe(self, tree: Tree, run: RunState, event: public.Payload) -> Context | None:
        self._tree = tree
        match event:
            case private.ModelStarted():
                return _within(self._start_chat(tree, run, event))
            case public.ToolStarted():
                return _within(self._start_tool(tree, run, event))
            case public.StepStarted() if isinstance(run.program, WorkflowState):
                is_undo = _is_undo(run.program, event.step_id)
                name = None if is_undo else event.goal
                return _within(self._start_step(tree, run, event.step_id, name))
            case StepResult():
                self._end_step(tree, run, event)
            case _ if isinstance(event, _HOST_CODE):
                return _within(self._run_span(tree, run))
            case private.ModelCompleted():
                self._end(event.attempt, None, of_usage(event.usage) | self._reply(event))
            case (
                private.ModelDeferred() | private.QuotaRefused() | private.ModelFailed(unsent=True)
            ):
                self._end(event.attempt, None, {"purra.unsent": True})
            case private.ModelFailed():
                self._end(event.attempt, event.code, of_usage(event.usage))
            case private.SetupCompleted():
                self._run_span(tree, run).set_attributes(_known(_subject(run)))
            case private.SetupFailed():
                self._note(tree, run, event, {"error.type": "hook_failed"})
            case private.MessageRead() | private.OutputRefused():
                self._note(tree, run, event, {})
            case private.RunInterrupted():
                self._end_activities(tree, run)
            case public.OutputFinal() if self._content and run.agent.is_workflow:
                self._run_span(tree, run).set_attributes(of_workflow_output(event.output))
            case public.RunWaiting():
                self._run_span(tree, run)
                self._end_all("waiting")
            case public.RunCompleted() | public.RunFailed() | public.RunCanceled():
                self._run_span(tree, run)
                status = _kind(event).removeprefix("run.")
                if run.agent.is_workflow:
                    self._end(self._undo_id, "interrupted", {})
                self._end(run.id, getattr(event, "code", None), {"purra.run.status": status})
            case _:
                self._observe_call(tree, run, event)
        return None

    def close(self) -> None:
        if self._tree and (blocked := self._tree.blocked) and self._tree.id in self._open:
            _mark_failed(self._open[self._tree.id].span, blocked.code)
            self._end_all("blocked")
        is_asleep = self._open and self._tree and waits.wake_at(self._tree) is not None
        self._end_all("sleeping" if is_asleep else None)

    def _observe_call(self, tree: Tree, run: RunState, event: public.Payload) -> None:
        """A call's span ends when its tool returns, though its result may come days later."""
        match event:
            case private.ToolResult():
                self._add_result(event)
            case private.ToolSleeping():
                self._add_result(event)
                self._end(event.call_id, None, {"purra.tool.status": "sleeping"})
            case public.ToolDeferred():
                self._end(event.call_id, None, {"purra.tool.status": "deferred"})
            case public.ToolFailed() if event.call_id not in self._open:
                call = tree.calls[event.call_id]
                attributes = {
                    # The name of a tool that does not exist is the model's own text.
                    "gen_ai.tool.name": call.tool.name if call.tool else None,
                    "gen_ai.tool.call.id": call.id,
                    "error.type": event.code,
                    "purra.expired": call.has_expired or None,
                }
                self._note(tree, run, event, attributes)
            case public.ToolCompleted() | public.ToolFailed():
                self._end(event.call_id, getattr(event, "code", None), {})
            case private.ToolDoubted():
                self._end(event.call_id, "outcome_uncertain", {})

    def _end_step(self, tree: Tree, run: RunState, event: StepResult) -> None:
        if event.step_id in self._open:
            result = Message("tool", event.content).text if self._content else None
            self._end(event.step_id, event.code, {"purra.step.result": result})
        elif event.code not in (None, "stopped"):  # that is a sleep or a step that was canceled
            attributes = {"purra.step.id": event.step_id, "error.type": event.code}
            self._run_span(tree, run).add_event("purra.step.failed", _known(attributes))

    def _add_result(self, event: private.ToolResult | private.ToolSleeping) -> None:
        if self._content and (call := self._open.get(event.call_id)):
            call.span.set_attribute("gen_ai.tool.call.result", Message("tool", event.content).text)

    def _note(
        self, tree: Tree, run: RunState, event: public.Payload, attributes: dict[str, Any]
    ) -> None:
        """Add an event to the Run's span, for something that has no span of its own."""
        self._run_span(tree, run).add_event(f"purra.{_kind(event)}", _known(attributes))

    def _end_activities(self, tree: Tree, run: RunState) -> None:
        """A `flow.undo` and the call of a sub-agent are no activities, and last through a halt."""
        for key, it in list(self._open.items()):
            call = tree.calls.get(str(key))
            if (
                it.run_id == run.id
                and key not in (run.id, self._undo_id)
                and not (call and call.child)
            ):
                self._end(key, "interrupted", {})

    def _end_all(self, status: str | None) -> None:
        """The latest first, so that none outlasts its parent."""
        for key, it in reversed(list(self._open.items())):
            self._end(key, None, {"purra.run.status": status if key == it.run_id else None})

    def _run_span(self, tree: Tree, run: RunState) -> Span:
        if run.id not in self._open:
            if above := tree.parent(run):
                call = self._open.get(call_id := run.call_id or "")
                parent = trace.set_span_in_context(
                    call.span if call else self._span_above(tree, above, tree.calls[call_id])
                )
            else:
                parent = _W3C.extract({"traceparent": tree.trace or ""}, context.Context())
            attributes = {"gen_ai.conversation.id": tree.session, "purra.run.id": run.id}
            if run.agent.is_workflow and self._content and run.request.input:
                attributes |= of_input(run.request.input)
            operation = "invoke_workflow" if run.agent.is_workflow else "invoke_agent"
            self._start(run, run.id, operation, run.agent.name, parent, attributes | _subject(run))
        return self._open[run.id].span

    def _span_above(self, tree: Tree, run: RunState, call: Call) -> Span:
        """That of the `flow.undo` which makes this call, or else the Run's."""
        flow = run.program
        if isinstance(flow, WorkflowState) and call.is_undo:
            if flow.undoing and self._undo_id not in self._open:  # an earlier driver began it
                self._start_step(tree, run, flow.undoing.step.id, None)
            if undo := self._open.get(self._undo_id):
                return undo.span
        return self._run_span(tree, run)

    def _start_step(self, tree: Tree, run: RunState, step_id: str, name: str | None) -> Span:
        """With no `name`, it is a `flow.undo`. The conventions have no operation for either."""
        parent = trace.set_span_in_context(self._run_span(tree, run))
        title = "flow.undo" if name is None else f"flow.step {name}"
        attributes = _known({"purra.step.id": step_id, "purra.step.name": name})
        span = self._tracer.start_span(title, parent, attributes=attributes)
        self._keep_open(run, step_id, span)
        if name is None:
            self._undo_id = step_id
        return span

    def _start_chat(self, tree: Tree, run: RunState, event: private.ModelStarted) -> Span:
        parent = trace.set_span_in_context(self._run_span(tree, run))
        model = current_model(cast(AgentRunState, run))
        attributes = of_model(model) | {
            "gen_ai.request.max_tokens": event.limit,
            "gen_ai.conversation.id": tree.session,
            "gen_ai.output.type": run.agent.output_schema and "json",
            "purra.purpose": event.purpose,
        }
        if server := model.server:
            attributes["server.address"], attributes["server.port"] = server
        if self._content and event.purpose in ("work", "presentation"):
            attributes |= of_input(requests.next_prompt(cast(AgentRunState, run)).messages)
        return self._start(run, event.attempt, "chat", model.model, parent, attributes)

    def _start_tool(self, tree: Tree, run: RunState, event: public.ToolStarted) -> Span:
        call = tree.calls[event.call_id]
        parent = trace.set_span_in_context(self._span_above(tree, run, call))
        attributes: dict[str, Any] = {
            "gen_ai.tool.name": event.tool,
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": "function",
            "purra.undo": True if tree.undoing or call.is_undo else None,
        }
        if self._content:
            attributes["gen_ai.tool.call.arguments"] = call.request.arguments
        return self._start(run, event.call_id, "execute_tool", event.tool, parent, attributes)

    def _reply(self, event: private.ModelCompleted) -> dict[str, Any]:
        reason = "tool_call" if event.calls else "stop"
        attributes: dict[str, Any] = {"gen_ai.response.finish_reasons": [reason]}
        if self._content:
            calls = [ToolCall(c.echo_id or c.call_id, c.tool, c.arguments) for c in event.calls]
            attributes |= of_output(Message("assistant", event.text, tool_calls=calls), reason)
        return attributes

    def _start(
        self,
        run: RunState,
        key: str | int,
        operation: str,
        subject: str,
        parent: context.Context,
        attributes: dict[str, Any],
    ) -> Span:
        kind = SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL
        known = _known(attributes | {"gen_ai.operation.name": operation})
        span = self._tracer.start_span(f"{operation} {subject}", parent, kind, known)
        self._keep_open(run, key, span)
        return span

    def _keep_open(self, run: RunState, key: str | int, span: Span) -> None:
        self._end(key, "interrupted", {})  # an earlier attempt, which never began
        self._open[key] = _Open(span, run.id)

    def _end(self, key: str | int, error: str | None, attributes: dict[str, Any]) -> None:
        if key in self._open:
            span = self._open.pop(key).span
            span.set_attributes(_known(attributes))
            if error:
                _mark_failed(span, error)
            span.end()


def _mark_failed(span: Span, code: str) -> None:
    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR)


def _within(span: Span) -> Context:
    """A context in which the spans of an HTTP client or a database nest under this one."""
    inside = copy_context()
    inside.run(context.attach, trace.set_span_in_context(span))
    return inside


def _kind(event: public.Payload) -> str:
    return str(event.__struct_config__.tag)


def _subject(run: RunState) -> dict[str, Any]:
    """The conventions have used both attributes for a workflow's name, which has no model."""
    agent = run.agent
    own = {"gen_ai.workflow.name": agent.name} if agent.is_workflow else of_model(agent.model)
    return {"gen_ai.agent.name": agent.name} | own


def _is_undo(flow: WorkflowState, step_id: str) -> bool:
    """One with nothing to undo is settled in the commit that starts it, and is no longer open."""
    steps = (it for it in reversed(flow.steps) if it and it.id == step_id)
    step = flow.open.get(step_id) or next(steps, None)
    return step is not None and step.request.method == "undo"


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
