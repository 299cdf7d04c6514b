"""`ar serve`: runs the function server until a signal stops it."""

import asyncio
import os
import signal
from contextlib import suppress
from typing import Any

from ar_cli.input.signals import run_loop, stop_signal
from ar_cli.output.console import Console
from purra.faas import server


def run_server(console: Console, folder: str, *, as_json: bool, **options: Any) -> None:
    received = run_loop(_serve(console, folder, as_json, options))
    # The pre-stop hooks have run, so end as the signal would have ended the process.
    if received == signal.SIGINT:
        raise KeyboardInterrupt
    signal.raise_signal(received)


async def _serve(console: Console, folder: str, as_json: bool, options: dict[str, Any]) -> int:
    """Serve until SIGTERM or SIGINT, and return the number of the one that came."""
    token = os.environ.get("YR_JWT_TOKEN", "").strip()

    def announce(address: str) -> None:
        if as_json:
            console.write_json({"server": address})
        else:
            console.write_line(f"Serving on {address}")
        if token:
            console.note("Every request needs the token in YR_JWT_TOKEN.")

    on_interrupt = signal.getsignal(signal.SIGINT)
    stop = stop_signal()
    if on_interrupt == signal.SIG_IGN:  # as a script's shell sets it, for `ar serve &`
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    serving = asyncio.create_task(server.serve(folder, token=token, on_ready=announce, **options))
    stop.add_done_callback(lambda _: serving.cancel())
    with suppress(asyncio.CancelledError):
        await serving
    return await stop
