"""`ar ui`: serves the pages until SIGTERM or Ctrl-C."""

import asyncio
import os
from contextlib import suppress

from ar_cli.input.signals import run_loop, stop_signal
from ar_cli.input.user import login_name
from ar_cli.output.console import Console
from purra import MemoryRepository
from purra.inspector import server
from purra.operations.loading import load_runner


def run_ui(
    console: Console,
    target: str | None,
    *,
    db: str | None,
    port: int | None,
    read_only: bool,
    by: str | None,
    as_json: bool,
) -> None:
    # Taken out of the environment, so that no tool's subprocess inherits it.
    token = os.environ.pop("PURRA_UI_TOKEN", "").strip() or None
    runner = None if target is None else load_runner(target)

    def announce(url: str) -> None:
        if as_json:
            console.write_json({"url": url})
        else:
            console.write_line(url)
        may = "see every Run" if read_only else "see and change every Run"
        console.note(f"Open that link. Whoever has it can {may}. Ctrl-C stops the server.")
        if runner and db is None and isinstance(runner.repository, MemoryRepository):
            console.note(
                "warning: the Runs are held in memory, and end here. Use --db to keep them."
            )

    async def serve() -> None:
        stop = stop_signal()
        serving = asyncio.create_task(
            server.serve(
                db,
                runner,
                port=port,
                token=token,
                read_only=read_only,
                by=by or login_name(),
                on_ready=announce,
            )
        )
        stop.add_done_callback(lambda _: serving.cancel())
        with suppress(asyncio.CancelledError):
            await serving

    run_loop(serve())
    console.note("Stopped.")
