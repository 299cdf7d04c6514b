"""A small real model on this machine, for the demo and the tests. It needs no API key.

llama.cpp and the weights go in `.cache/local-model/`, with a virtual environment of their own.
Delete that folder to remove them.
"""

import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MODEL = "smollm2"

_HERE = Path(__file__).resolve().parent
_CACHE = _HERE.parents[1] / ".cache" / "local-model"
_PYTHON = _CACHE / "venv" / "bin" / "python"
_WEIGHTS = _CACHE / "smollm2-360m-instruct-q8_0.gguf"
_WANTED = _HERE / "requirements.txt"
_INSTALLED = _CACHE / "venv" / "requirements.txt"


class LocalModelError(Exception):
    """The model could not be installed or started."""


def is_installed() -> bool:
    """Whether `serve` can start without downloading anything."""
    return _has_packages() and _WEIGHTS.exists()


def install() -> None:
    """Fetch whatever is missing, with progress on stderr."""
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the demo and the tests may start together
        if not _has_packages():
            _say(f"Installing llama.cpp in {_CACHE}")
            _run("create its environment", sys.executable, "-m", "venv", "--clear", _CACHE / "venv")
            _run("install llama.cpp", _PYTHON, "-m", "pip", "install", "--quiet", "-r", _WANTED)
            _INSTALLED.write_bytes(_WANTED.read_bytes())
        if not _WEIGHTS.exists():
            _say("Fetching a small model (about 700 MB, the first time only)")
            _run("download the model", _PYTHON, _HERE / "download.py", _WEIGHTS)


@contextmanager
def serve() -> Iterator[str]:
    """Start the model and give its OpenAI-compatible base URL. It ends with this process."""
    install()
    with subprocess.Popen(
        [_PYTHON, _HERE / "serve.py", _WEIGHTS],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is meant for the client
    ) as server:
        try:
            assert server.stdout is not None
            url = server.stdout.readline().strip()
            if not url:
                raise LocalModelError(f"llama.cpp did not start. Delete {_CACHE} and try again.")
            yield url
        finally:
            server.kill()


def _has_packages() -> bool:
    return (
        _PYTHON.exists() and _INSTALLED.exists() and _INSTALLED.read_bytes() == _WANTED.read_bytes()
    )


def _run(purpose: str, *command: str | Path) -> None:
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    if subprocess.run(command, env=os.environ | quiet, stdout=2).returncode:
        raise LocalModelError(f"Could not {purpose}: the cause is printed above.")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
