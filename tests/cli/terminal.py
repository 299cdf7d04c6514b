"""Runs a command on a pseudo-terminal."""

import fcntl
import os
import select
import subprocess
import termios

from tests.cli.command import PATIENCE_S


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
        os.write(self._master, keys.encode(errors="surrogateescape"))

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
