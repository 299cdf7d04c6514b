"""Running the installed `ar` as a user would: through pipes, or on a terminal."""

import asyncio
import fcntl
import json
import os
import select
import subprocess
import sysconfig
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from purra import Agent, Budgets, Run, RunSnapshot, SqliteRepository

# Not from PATH, where `ar` is usually the archiver.
AR = str(Path(sysconfig.get_path("scripts"), "ar"))
PATIENCE_S = 60


def agent(name: str) -> str:
    return f"{Path(__file__).with_name('agents.py')}:{name}"


def ar(*arguments: str, stdin: str = "", **env: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        [AR, *arguments],
        input=stdin.encode(),
        capture_output=True,
        env=os.environ | env,
        timeout=PATIENCE_S,
    )
    # Decoded here, as text mode would turn a stray carriage return into a newline.
    out, err = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(done.args, done.returncode, out, err)


def stored_runs(path: str = "runs.db") -> list[RunSnapshot[str]]:
    async def read() -> list[RunSnapshot[str]]:
        async with SqliteRepository(path) as runs:
            handles = [await Run.open(runs, info.run_id) for info in await runs.list_runs()]
            return [await handle.snapshot() for handle in handles]

    return asyncio.run(read())


@contextmanager
def started(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    pipe = subprocess.PIPE
    with subprocess.Popen([AR, *arguments], stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def until(condition: Callable[[], object]) -> None:
    give_up = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def submit(agent: Agent[str], *run_ids: str, message: str = "Go", start: bool = True) -> None:
    """Put Runs in runs.db, each driven until it ends or waits, or else left to a worker."""

    async def store() -> None:
        async with SqliteRepository("runs.db") as runs, agent.replace(repository=runs) as stored:
            for run_id in run_ids:
                run = await stored.submit(
                    message, budgets=Budgets(None), run_id=run_id, start=start
                )
                if start:
                    await run.wait()

    asyncio.run(store())


def paid() -> list[str]:
    ledger = Path("ledger")
    return [json.loads(line) for line in ledger.read_text().splitlines()] if ledger.exists() else []


class Terminal:
    """A command on a pseudo-terminal of its own, where typing Ctrl-C sends it SIGINT."""

    def __init__(self, *command: str) -> None:
        self._master, slave = os.openpty()
        self._process = subprocess.Popen(
            command,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self._received = b""
        self._matched = 0

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._master)

    @property
    def screen(self) -> str:
        return self._received.decode(errors="replace").replace("\r\n", "\n")

    def type(self, keys: str) -> None:
        os.write(self._master, keys.encode())

    def expect(self, text: str) -> None:
        """Wait for `text` to appear after whatever was last expected."""
        while (found := self.screen.find(text, self._matched)) < 0:
            assert self._receive(), f"ended without showing {text!r}:\n{self.screen}"
        self._matched = found + len(text)

    def exit_code(self) -> int:
        while self._receive():
            pass
        assert "Traceback" not in self.screen, self.screen
        return self._process.wait(PATIENCE_S)

    def _receive(self) -> bool:
        assert select.select([self._master], [], [], PATIENCE_S)[0], f"stalled:\n{self.screen}"
        try:
            data = os.read(self._master, 65536)
        except OSError:  # how Linux says that the other end has closed
            return False
        self._received += data
        return bool(data)
