"""The pages of a Run: its conversation, timeline, model calls and export."""

import math
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from purra.core.journal.errors import UNREADABLE
from purra.core.journal.private_events import RunForked
from purra.core.values.checks import check_name
from purra.core.values.errors import PurraError, invalid
from purra.inspector import bars, conversations
from purra.inspector.acting.offers import is_unclaimed, offers_for
from purra.inspector.conversations import BLOCKS_ON_A_PAGE, Turn
from purra.inspector.listed_runs import listed_runs
from purra.inspector.open_runs import open_runs
from purra.inspector.rendering import is_update, render
from purra.inspector.site import site_of
from purra.operations import exports, sent_requests
from purra.operations.amounts import to_json
from purra.operations.export_paths import file_name
from purra.operations.listing import Listed
from purra.operations.lookup import find_root, find_run, root_id
from purra.operations.run_summary import RunSummary, summarise
from purra.process import clock

_ROWS_ON_A_PAGE = 250
_TURNS_LISTED = 12


@dataclass(frozen=True)
class Paging:
    """Which of a long Run's items a page has. Pages are numbered from 1."""

    number: int
    last: int
    items: slice

    @classmethod
    def of(cls, request: Request, count: int, size: int) -> "Paging":
        last = max(1, math.ceil(count / size))
        number = min(last, _number(request, "page", default="1"))
        return cls(number, last, slice((number - 1) * size, number * size))


def _number(request: Request, name: str, default: str = "") -> int:
    text = request.query_params.get(name, default)
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text)):
        raise invalid(f"{name} must be a whole number above 0, not {text!r:.80}.")
    return int(text)


async def _open(request: Request) -> Turn:
    """The Run that the address names, perhaps by the start of its id."""
    run_id, known = request.query_params.get("id", ""), open_runs(request)
    if (root := known.holding(run_id) if is_update(request) else None) is None:
        run = await find_run(site_of(request).repository, run_id)
        root, run_id = root_id(run), run.id
    opened = await known.get(root, afresh=not is_update(request))
    if run_id not in opened.tree.runs and not opened.problem:
        raise PurraError("unknown_run", f"Run {root} has no child {run_id}.")
    return Turn(opened, run_id)


async def _summary(turn: Turn) -> RunSummary:
    opened, tree = turn.opened, turn.tree
    known = opened.summaries  # which a new event replaces, even during the wait below
    # Who is ahead of a queued Run, and whether an undo has a retry, is in other journals.
    if turn.run_id not in known or not tree.is_admitted or tree.undoing:
        known[turn.run_id] = await summarise(opened.run(turn.run_id), turn.snapshot)
    return known[turn.run_id]


async def _chart(turn: Turn) -> tuple[bars.Chart, str]:
    """The timeline, and a version that changes when it does."""
    opened = turn.opened
    known, version = opened.timelines, opened.version
    if turn.run_id not in known:
        known[turn.run_id] = await bars.read_rows(opened.run(turn.run_id), turn.tree.seq)
    rows, now = known[turn.run_id], clock.now()
    if any(row.is_open for row in rows):
        version += f"-{now:.0f}"
    return bars.lay_out(rows, now), version


def _relatives(turn: Turn, summary: RunSummary) -> list[tuple[str, str]]:
    """The Runs of its tree and lineage that are next to it, each with how it is related."""
    tree, origin = turn.tree, summary["origin"]
    if parent := tree.parent(tree.runs[turn.run_id]):
        return [("Child of", parent.id)]
    forks = [it.run_id for it in tree.followed_by if isinstance(it, RunForked)]
    related = [
        ("Undo of", summary["undo_of"]),
        ("Fork of" if summary["is_fork"] else "Retry of", origin != summary["undo_of"] and origin),
        ("Retried as", summary["retry"]),
        *(("Forked as", it) for it in forks),
        ("Undone by", summary["undo"]),
    ]
    return [(name, run_id) for name, run_id in related if run_id]


async def _turns(request: Request, session: str | None) -> list[Listed]:
    if session is None:
        return []
    infos = await site_of(request).repository.list_runs(session=session, limit=_TURNS_LISTED)
    return [await listed_runs(request).complete(info) for info in reversed(infos)]


async def _run_page(request: Request, view: str) -> Response:
    site, turn = site_of(request), await _open(request)
    try:
        await turn.opened.load()
        chart, chart_version = await _chart(turn)
        summary = await _summary(turn)
    except PurraError as error:
        if error.code not in UNREADABLE:
            raise
        return render(request, "unreadable.html", status_code=409, turn=turn, problem=error)
    calls = [it.row for it in chart.bars if it.row.entry.step == "model"]
    count, size = {
        "conversation": (turn.size, BLOCKS_ON_A_PAGE),
        "timeline": (len(chart.bars), _ROWS_ON_A_PAGE),
        "calls": (len(calls), _ROWS_ON_A_PAGE),
    }[view]
    return render(
        request,
        f"run_{view}.html",
        view=view,
        paging=Paging.of(request, count, size),
        summary=summary,
        relatives=_relatives(turn, summary),
        turns=await _turns(request, turn.tree.session),
        offers=await offers_for(site, turn.opened, turn.run_id),
        is_unclaimed=turn.snapshot.status == "running" and await is_unclaimed(site, turn.tree),
        turn=turn,
        tree=turn.tree,
        state=turn.tree.runs[turn.run_id],
        snapshot=turn.snapshot,
        chart=chart,
        chart_version=chart_version,
        calls=calls,
    )


async def _request(request: Request) -> Response:
    turn, attempt = await _open(request), _number(request, "attempt")
    await turn.opened.load()
    sent = (await sent_requests.read_requests(turn.opened.run(turn.run_id))).own
    attempts = [it.attempt for it in sent]
    if attempt not in attempts:
        raise PurraError("unknown_call", f"Run {turn.run_id} has sent no model call {attempt}.")
    number = attempts.index(attempt) + 1
    if request.url.path.endswith(".json"):
        data = to_json(sent_requests.as_data(number, sent[number - 1]))
        return _download(data.encode(errors="backslashreplace"), f"request-{number}.json")
    chart, _ = await _chart(turn)
    entry = next((it.row.entry for it in chart.bars if it.row.attempt == attempt), None)
    return render(
        request,
        "request.html",
        turn=turn,
        sent=sent[number - 1],
        number=number,
        attempts=attempts,
        entry=entry,
    )


async def _tool_call(request: Request) -> Response:
    turn, call_id = await _open(request), request.query_params.get("call", "")
    call = (await turn.opened.load()).calls.get(call_id)
    if call is None:
        raise PurraError("unknown_call", f"Run {turn.run_id} has no tool call {call_id!r:.80}.")
    return render(request, "tool_call.html", turn=turn, call=call)


async def _export(request: Request) -> Response:
    repository = site_of(request).repository
    run_id = await find_root(repository, request.query_params.get("id", ""), verb="Export")
    return _download(await exports.encode(repository, run_id), file_name(run_id))


def _download(data: bytes, name: str) -> Response:
    headers = {"content-disposition": f'attachment; filename="{name}"'}
    return Response(data, headers=headers, media_type="application/json")


async def _session(request: Request) -> Response:
    name = request.query_params.get("name", "")
    check_name("name", name)
    turns = await conversations.of_session(request, name)
    return render(request, "session.html", name=name, turns=turns, most=conversations.MOST_TURNS)


ROUTES = [
    Route("/run", partial(_run_page, view="conversation")),
    Route("/run/timeline", partial(_run_page, view="timeline")),
    Route("/run/calls", partial(_run_page, view="calls")),
    Route("/run/request", _request),
    Route("/run/request.json", _request),
    Route("/run/tool", _tool_call),
    Route("/run/export", _export),
    Route("/session", _session),
]
