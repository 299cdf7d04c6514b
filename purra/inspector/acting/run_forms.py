"""The forms on a Run's page: steer, cancel, resume, retry, fork and undo."""

import secrets
from functools import partial
from typing import Any, cast

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from purra.agent import Agent
from purra.core.machine.state import Tree
from purra.core.values.config import digest
from purra.core.values.errors import PurraError, invalid
from purra.engine import journals
from purra.inspector.acting import driving
from purra.inspector.acting.decisions import explain_hook
from purra.inspector.acting.forms import Done
from purra.inspector.acting.offers import identity
from purra.inspector.rendering import render
from purra.inspector.site import Site, run_url, site_of
from purra.operations import undoing
from purra.operations.deciding import end_expired
from purra.operations.loading import as_workflow
from purra.operations.lookup import find_root
from purra.operations.retrying import retry_budgets
from purra.operations.shown_items import only_if, replaced
from purra.run import Run


class Named(Struct):
    run: str


class Shown(Named):
    """`shown` tells the Run that was on the screen from a later one with its id."""

    shown: str


class Steer(Shown):
    text: str
    key: str


class Retry(Shown):
    afresh: bool = False


class Fork(Shown):
    text: str
    branch: bool = False


class Undo(Shown):
    plan: str


async def steer(site: Site, form: Steer) -> Done:
    if not form.text.strip():
        raise invalid("Write a message first.")
    run = await _open_shown(site, form)
    try:
        await run.steer(form.text, key=form.key, by=site.by)
    except PurraError as error:
        raise explain_hook(error) from None
    await driving.drive_after_command(site, run)
    return Done("Sent. The model reads it at its next call.")


async def cancel(site: Site, form: Shown) -> Done:
    run = await _open_shown(site, form)
    if (snapshot := await run.snapshot()).ended:
        raise PurraError("run_ended", f"This Run has ended already, as {snapshot.status}.")
    await run.cancel(by=site.by)
    await driving.drive_after_command(site, run)  # the parent of a child goes on
    return Done("Canceled.")


async def resume(site: Site, form: Named) -> Done:
    await driving.drive(driving.target_of(site), form.run)
    return Done("Resumed.")


async def clear_expired(site: Site, form: Named) -> Done:
    run = await driving.open_run(site, form.run)
    await end_expired(run)
    await driving.drive_after_command(site, run)
    return Done("The expiry is recorded.")


async def retry(site: Site, form: Retry) -> Done:
    target = driving.target_of(site)
    await _load_shown(site, form)
    fresh = target.budgets if form.afresh else None
    budgets = await retry_budgets(site.repository, form.run, fresh, None)
    return Done(go=run_url((await target.retry(form.run, budgets=budgets)).id))


async def fork_page(request: Request) -> Response:
    site = site_of(request)
    _agent_of(site)
    tree = await _load_root(request, "Fork")
    shown = identity(tree, tree.id)
    return render(request, "acting/fork.html", tree=tree, shown=shown, text=_editable(tree))


async def fork(site: Site, form: Fork) -> Done:
    agent, tree = _agent_of(site), await _load_shown(site, form)
    is_edited = form.text.strip() and form.text != _editable(tree)
    run = await agent.fork(
        form.run,
        input=form.text if is_edited else None,
        session=new_session() if form.branch else None,
    )
    return Done(go=run_url(run.id))


async def undo_page(request: Request) -> Response:
    target = driving.target_of(site_of(request))
    tree = await _load_root(request, "Undo")
    state = await undoing.read_state(target, tree.id)
    shown = identity(tree, tree.id)
    return render(request, "acting/undo.html", state=state, shown=shown, plan=_plan(state))


async def undo(site: Site, form: Undo) -> Done:
    target = driving.target_of(site)
    await _load_shown(site, form)
    state = await undoing.read_state(target, form.run)
    if state.snapshot:
        return Done(go=run_url(state.snapshot.run_id))
    if _plan(state) != form.plan:
        message = "The plan has changed, so nothing was undone. Reload the page to see the new one."
        raise PurraError("run_conflict", message)
    return Done(go=run_url((await target.undo(form.run, by=site.by)).id))


def new_session() -> str:
    return f"chat-{secrets.token_hex(6)}"


def _agent_of(site: Site) -> Agent[Any]:
    if as_workflow(target := driving.target_of(site)):
        raise invalid("A workflow's Run cannot be forked. Retry it, or start a new one.")
    return cast("Agent[Any]", target)


def _check_is_shown(form: Shown, tree: Tree) -> None:
    if identity(tree, form.run) != form.shown:
        raise replaced(form.run)


async def _open_shown(site: Site, form: Shown) -> Run[Any]:
    return only_if(await driving.open_run(site, form.run), partial(_check_is_shown, form))


async def _load_shown(site: Site, form: Shown) -> Tree:
    _check_is_shown(form, tree := await journals.load(site.repository, form.run))
    return tree


async def _load_root(request: Request, verb: str) -> Tree:
    repository = site_of(request).repository
    run_id = await find_root(repository, request.query_params.get("id", ""), verb=verb)
    return await journals.load(repository, run_id)


def _editable(tree: Tree) -> str:
    """The Run's message, as a browser's text field would give it back. Empty unless it is text."""
    first, *others = tree.root.request.input or [None]
    if others or first is None or not isinstance(first.content, str):
        return ""
    return first.content.replace("\r\n", "\n").replace("\r", "\n")


def _plan(state: undoing.UndoState) -> str:
    return digest([[it.call_id, it.arguments] for it in state.to_undo])
