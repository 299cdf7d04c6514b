"""A chat with the target. For a Workflow, the same address has a form that starts a Run."""

from typing import Annotated, Any, cast

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from purra.agent import Agent
from purra.core.values.checks import check_name
from purra.core.values.errors import invalid
from purra.core.values.snapshot import RunInfo
from purra.inspector import conversations
from purra.inspector.acting import driving
from purra.inspector.acting.forms import Done
from purra.inspector.acting.offers import offers_for
from purra.inspector.acting.run_forms import new_session
from purra.inspector.rendering import render
from purra.inspector.site import Site, run_url, site_of, url
from purra.operations.loading import as_workflow
from purra.operations.workflow_input import load_input
from purra.runner import Runner

_RECENT_RUNS, _RECENT_CHATS = 200, 8


class Message(Struct):
    """The `key` stays the same until the text is taken or changed, so a repeat adds nothing."""

    text: str
    key: Annotated[str, Meta(pattern="^[0-9a-f]{20}$")]
    session: str | None = None


async def chat_page(request: Request) -> Response:
    site, session = site_of(request), request.query_params.get("session")
    if site.target is None:
        return render(request, "acting/no_target.html")
    if workflow := as_workflow(site.target):
        return render(request, "acting/start.html", schema=workflow._input.schema)
    if not session:
        return RedirectResponse(url("/chat", session=new_session()), 303)
    check_name("session", session)
    turns = await conversations.of_session(request, session)
    last = turns[-1].opened if turns else None
    return render(
        request,
        "acting/chat.html",
        session=session,
        turns=turns,
        last=last,
        offers=last and await offers_for(site, last, last.id),
        recent=[] if turns else await _recent_chats(site.target),
    )


async def send(site: Site, form: Message) -> Done:
    target = driving.target_of(site)
    run_id, budgets = driving.OWN_PREFIX + form.key, target._budgets_or_default
    if workflow := as_workflow(target):
        run = await workflow.submit(load_input(workflow, form.text), budgets=budgets, run_id=run_id)
        return Done(go=run_url(run.id))
    if not form.text.strip():
        raise invalid("Write a message first.")
    await cast("Agent[Any]", target).submit(
        form.text, budgets=budgets, run_id=run_id, session=form.session, if_busy="steer"
    )
    return Done()


async def _recent_chats(target: Runner[Any]) -> list[RunInfo]:
    """The latest Run of each."""
    latest: dict[str, RunInfo] = {}
    for info in await target.repository.list_runs(
        prefix=driving.OWN_PREFIX, agent=target.name, limit=_RECENT_RUNS
    ):
        if info.session:
            latest.setdefault(info.session, info)
    return list(latest.values())[:_RECENT_CHATS]
