"""The spans of an undo."""

from tests.integrations.test_tracing import traces
from tests.undo.hotel import call_ids, ended

__all__ = ["traces"]


async def test_an_undos_spans_are_marked_and_have_no_private_text(hotel, agent, traces):
    hotel.faults["cancel", "secret"] = ["refuse"]
    run = await ended(agent.submit("secret clerk:a"))
    assert traces.values("purra.undo") == []
    before = len(traces.spans)
    await ended(agent.undo(run.id))
    traces.check()
    spans = traces.spans[before:]
    assert not any(it.name.startswith("chat") for it in spans)
    books = [it.attributes for it in spans if it.name == "execute_tool book"]
    assert [
        (it["gen_ai.tool.call.id"], it["purra.undo"], it.get("error.type")) for it in books
    ] == [*zip((await call_ids(run))[::-1], [True, True], [None, "tool_error"], strict=True)]
