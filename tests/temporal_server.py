"""Temporal's real dev server, on loopback: `with TemporalServer(folder) as server`."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.components import unavailable

_INSTALLED = Path(__file__).parent.parent / ".cache/temporal/bin"
CLI = shutil.which("temporal", path=_INSTALLED) or shutil.which("temporal")
_MISSING = "the Temporal CLI is not installed; `make test` installs it, given micromamba"


class TemporalServer:
    """It keeps its state in `folder`, and its `address`, from `stop` or `kill` to `start`."""

    def __init__(self, folder):
        if CLI is None:
            raise RuntimeError(_MISSING)
        self._folder = Path(folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        # No profile or TEMPORAL_ADDRESS of the user's may point the CLI elsewhere.
        self._env = {"HOME": str(self._folder), "PATH": os.defpath}
        self._env["TEMPORAL_VERSION_CHECK_DISABLED"] = "1"
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        log = self._folder / "temporal.log"
        command = [CLI, "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        command += ["--port", str(self._port), "--db-filename", self._folder / "temporal.db"]
        command += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=NORMAL"]
        command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        # On a small machine, one partition is faster than the default four.
        for side in "Read", "Write":
            command += ["--dynamic-config-value", f"matching.numTaskqueue{side}Partitions=1"]
        with log.open("ab") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output, env=self._env)
        give_up = time.monotonic() + 60
        while not self._is_up():
            if self._process.poll() is not None or time.monotonic() > give_up:
                self.kill()
                raise RuntimeError(f"Temporal did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)

    def stop(self):
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _is_up(self):
        command = [CLI, "operator", "namespace", "describe", "--namespace", "default"]
        command += ["--address", self.address, "--command-timeout", "5s"]
        return subprocess.run(command, capture_output=True, env=self._env).returncode == 0


@pytest.fixture(scope="module")
def temporal_server(tmp_path_factory):
    if CLI is None:
        unavailable(_MISSING)
    with TemporalServer(tmp_path_factory.mktemp("temporal")) as server:
        yield server
