"""OpenTelemetry spans for Runs, model calls and tools, after the GenAI conventions."""

import re
from contextvars import Context, copy_context
from typing import Any, NamedTuple, cast

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine import waits
from purra.core.machine.agent_loop import requests
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.machine.state import RunState, Tree
from purra.core.values import jsontext
from purra.core.values.messages import Message, ToolCall
from purra.core.values.model import ModelCapabilities, Usage
from purra.engine import tracing
from purra.process.extras import extra

with extra("otel"):
    from opentelemetry import context, trace
    from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

__all__ = ["instrument", "uninstrument"]

_W3C = TraceContextTextMapPropagator()
# Each provider's domains. The names are the conventions' well-known ones, except "openrouter".
_PROVIDERS = {
    "openai": r"api\.openai\.com",
    "anthropic": r"api\.anthropic\.com",
    "azure.ai.openai": (
        r"(openai|cognitiveservices)\.azure\.(com|us|cn)"
        r"|api\.cognitive\.(microsoft\.(com|us)|azure\.cn)"
    ),
    "azure.ai.inference": r"ai\.azure\.(com|us|cn)",
    "aws.bedrock": r"bedrock[\w-]*\.[\w-]+\.((vpce\.)?amazonaws\.com|api\.aws)",
    "gcp.gemini": r"generativelanguage\.googleapis\.com",
    "gcp.vertex_ai": r"([\w-]+-)?aiplatform\.([\w-]+\.rep\.)?googleapis\.com",
    "ibm.watsonx.ai": r"ml\.cloud\.ibm\.com",
    "cohere": r"cohere\.(com|ai)",
    "deepseek": r"deepseek\.com",
    "groq": r"groq\.com",
    "mistral_ai": r"mistral\.ai",
    "moonshot_ai": r"moonshot\.(ai|cn)",
    "openrouter": r"openrouter\.ai",
    "perplexity": r"perplexity\.ai",
    "x_ai": r"x\.ai",
}
# The events that announce a call of a hook.
_HOOKS = (
    private.SetupStarted,
    private.InputChecking,
    private.ToolReviewing,
    private.ToolFiltering,
    private.OutputChecking,
    private.PendingNotifying,
)


def instrument(*, tracer_provider: TracerProvider | None = None, content: bool = False) -> None:
    """Trace each Run that this process drives from now on.

    Only with `content` do spans carry messages, tool arguments and tool results.
    """
    tracing.tracer = _Tracer(trace.get_tracer("purra", tracer_provider=tracer_provider), content)


def uninstrument() -> None:
    """Trace no more Runs."""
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
        self._open: dict[str | int, _Open] = {}  # by run id, call id, or a model call's attempt
        self._tree: Tree | None = None

    def observe(self, tree: Tree, run: RunState, event: public.Payload) -> Context | None:
        self._tree = tree
        match event:
            case private.ModelStarted():
                return _within(self._start_chat(tree, run, event))
            case public.ToolStarted():
                return _within(self._start_tool(tree, run, event))
            case _ if isinstance(event, _HOOKS):
                return _within(self._run_span(tree, run))
            case private.ModelCompleted():
                self._end(event.attempt, None, _usage(event.usage) | self._reply(event))
            case (
                private.ModelDeferred() | private.QuotaRefused() | private.ModelFailed(unsent=True)
            ):
                self._end(event.attempt, None, {"purra.unsent": True})
            case private.ModelFailed():
                self._end(event.attempt, event.code, _usage(event.usage))
            case private.SetupCompleted():
                self._run_span(tree, run).set_attributes(_known(_model(run.agent.model)))
            case private.SetupFailed():
                self._note(tree, run, event, {"error.type": "hook_failed"})
            case private.MessageRead() | private.OutputRefused():
                self._note(tree, run, event, {})
            case private.RunInterrupted():
                self._end_activities(tree, run)
            case public.RunWaiting():
                self._run_span(tree, run)
                self._end_all("waiting")
            case public.RunCompleted() | public.RunFailed() | public.RunCanceled():
                self._run_span(tree, run)
                status = _kind(event).removeprefix("run.")
                self._end(run.id, getattr(event, "code", None), {"purra.run.status": status})
            case _:
                self._observe_call(tree, run, event)
        return None

    def close(self) -> None:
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

    def _add_result(self, event: private.ToolResult | private.ToolSleeping) -> None:
        if self._content and (call := self._open.get(event.call_id)):
            call.span.set_attribute("gen_ai.tool.call.result", Message("tool", event.content).text)

    def _note(
        self, tree: Tree, run: RunState, event: public.Payload, attributes: dict[str, Any]
    ) -> None:
        """Add an event to the Run's span, for something that has no span of its own."""
        self._run_span(tree, run).add_event(f"purra.{_kind(event)}", _known(attributes))

    def _end_activities(self, tree: Tree, run: RunState) -> None:
        """The call of a sub-agent is no activity: it lasts as long as its child Run."""
        for key, it in list(self._open.items()):
            call = tree.calls.get(str(key))
            if it.run_id == run.id and key != run.id and not (call and call.child):
                self._end(key, "interrupted", {})

    def _end_all(self, status: str | None) -> None:
        """The latest first, so that none outlasts its parent."""
        for key, it in reversed(list(self._open.items())):
            self._end(key, None, {"purra.run.status": status if key == it.run_id else None})

    def _run_span(self, tree: Tree, run: RunState) -> Span:
        if run.id not in self._open:
            if above := tree.parent(run):
                call = self._open.get(run.call_id or "")
                parent = trace.set_span_in_context(
                    call.span if call else self._run_span(tree, above)
                )
            else:
                parent = _W3C.extract({"traceparent": tree.trace or ""}, context.Context())
            attributes = {
                "gen_ai.agent.name": run.agent.name,
                "gen_ai.conversation.id": tree.session,
                "purra.run.id": run.id,
            }
            attributes |= _model(run.agent.model)
            self._start(run, run.id, "invoke_agent", run.agent.name, parent, attributes)
        return self._open[run.id].span

    def _start_chat(self, tree: Tree, run: RunState, event: private.ModelStarted) -> Span:
        parent = trace.set_span_in_context(self._run_span(tree, run))
        model = current_model(cast(AgentRunState, run))
        attributes = _model(model) | {
            "gen_ai.request.max_tokens": event.limit,
            "gen_ai.conversation.id": tree.session,
            "gen_ai.output.type": run.agent.output_schema and "json",
            "purra.purpose": event.purpose,
        }
        if server := model.server:
            attributes["server.address"], attributes["server.port"] = server
        if self._content and event.purpose in ("work", "presentation"):
            messages = requests.next_prompt(cast(AgentRunState, run)).messages
            attributes["gen_ai.input.messages"] = _json(list(map(_message, messages)))
        return self._start(run, event.attempt, "chat", model.model, parent, attributes)

    def _start_tool(self, tree: Tree, run: RunState, event: public.ToolStarted) -> Span:
        parent = trace.set_span_in_context(self._run_span(tree, run))
        attributes: dict[str, Any] = {
            "gen_ai.tool.name": event.tool,
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": "function",
            "purra.undo": True if tree.undoing else None,
        }
        if self._content:
            attributes["gen_ai.tool.call.arguments"] = tree.calls[event.call_id].request.arguments
        return self._start(run, event.call_id, "execute_tool", event.tool, parent, attributes)

    def _reply(self, event: private.ModelCompleted) -> dict[str, Any]:
        reason = "tool_call" if event.calls else "stop"
        attributes: dict[str, Any] = {"gen_ai.response.finish_reasons": [reason]}
        if self._content:
            calls = [ToolCall(c.echo_id or c.call_id, c.tool, c.arguments) for c in event.calls]
            message = _message(Message("assistant", event.text, tool_calls=calls))
            attributes["gen_ai.output.messages"] = _json([message | {"finish_reason": reason}])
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
        self._end(key, "interrupted", {})  # an earlier attempt, which never began
        span = self._tracer.start_span(f"{operation} {subject}", parent, kind, known)
        self._open[key] = _Open(span, run.id)
        return span

    def _end(self, key: str | int, error: str | None, attributes: dict[str, Any]) -> None:
        if key in self._open:
            span = self._open.pop(key).span
            span.set_attributes(_known(attributes | {"error.type": error}))
            if error:
                span.set_status(StatusCode.ERROR)
            span.end()


def _within(span: Span) -> Context:
    """A context in which the spans of an HTTP client or a database nest under this one."""
    inside = copy_context()
    inside.run(context.attach, trace.set_span_in_context(span))
    return inside


def _kind(event: public.Payload) -> str:
    return str(event.__struct_config__.tag)


def _model(model: ModelCapabilities) -> dict[str, Any]:
    return {"gen_ai.request.model": model.model, "gen_ai.provider.name": _provider(model)}


def _provider(model: ModelCapabilities) -> str | None:
    """Many servers speak OpenAI's API or Anthropic's, so the host says whose it is."""
    if model.server is None or model.provider not in ("openai", "anthropic"):
        return model.provider
    host = model.server[0].rstrip(".")
    known = (name for name, at in _PROVIDERS.items() if re.search(rf"(^|\.)({at})$", host))
    return next(known, f"{model.provider}_compatible")


def _usage(usage: Usage | None) -> dict[str, Any]:
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.generation_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def _message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        result = {"type": "tool_call_response", "id": message.tool_call_id}
        return {"role": "tool", "parts": [result | {"response": message.text}]}
    parts = [{"type": "text", "content": message.text}] if message.text else []
    for call in message.tool_calls:
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        )
    return {"role": message.role, "parts": parts}


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _json(value: object) -> str:
    return jsontext.encode(value).decode()
