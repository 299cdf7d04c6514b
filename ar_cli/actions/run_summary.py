"""A Run's pending items, as `ar runs show` and `ar runs cancel` print them."""

from typing import Any

from ar_cli.output.pending import decision_lines, pending_lines
from purra import Run
from purra.operations.deciding import filtered_calls
from purra.operations.run_summary import RunSummary


async def describe_pending(run: Run[Any], summary: RunSummary, db: str | None) -> list[str]:
    """Each pending item of the summary, with the commands that decide it."""
    lines: list[str] = []
    filtered = await filtered_calls(run) if summary["pending"] else set()
    for item in summary["pending"]:
        lines += "", *pending_lines(item)
        if why := summary["why_uncertain"].get(item.call_id):
            lines.append(f"  Why: {why}")
        lines += decision_lines(item, db, "TARGET" if item.call_id in filtered else None)
    return lines
