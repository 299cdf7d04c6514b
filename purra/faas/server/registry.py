"""The deployed functions, stored in a file so that they survive a restart."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from purra.core.values import jsontext
from purra.core.values.errors import PurraError
from purra.faas.names import URN_PREFIX, latest_urn
from purra.faas.server.replies import PlatformError
from purra.faas.server.spec import HOOK_FIELDS, Spec


class Function(msgspec.Struct, frozen=True):
    spec: Spec
    revision: str

    @property
    def urn(self) -> str:
        return latest_urn(self.spec.name)

    def describe(self) -> dict[str, object]:
        fields: dict[str, object] = msgspec.to_builtins(self.spec)
        del fields["environment"]  # it may contain API keys
        for key in HOOK_FIELDS:  # the platform's replies do not have them
            del fields[key]
        counts = "minInstance", "maxInstance", "concurrentNum"
        return fields | {
            **{key: int(str(fields[key])) for key in counts},
            "functionUrn": URN_PREFIX + self.spec.name,
            "functionVersionUrn": self.urn,
            "revisionId": self.revision,
            "versionNumber": "latest",
        }


def name_in(identifier: str) -> str:
    """Extract a function's name from `identifier`, which is a name or a URN."""
    return identifier.removeprefix(URN_PREFIX).removesuffix(":latest")


class Registry:
    def __init__(self, path: Path) -> None:
        self._path = path
        stored = path.read_bytes() if path.exists() else b"{}"
        self.functions = jsontext.decode(stored, msgspec.json.Decoder(dict[str, Function]))

    def put(self, spec: Spec) -> Function:
        revision = int(datetime.now(UTC).strftime("%Y%m%d%H%M%S%f")[:-3])
        if old := self.functions.get(spec.name):  # two updates may share a millisecond
            revision = max(revision, int(old.revision) + 1)
        function = Function(spec, str(revision))
        self._save(self.functions | {spec.name: function})
        return function

    def remove(self, name: str) -> None:
        self._save({key: kept for key, kept in self.functions.items() if key != name})

    def _save(self, functions: dict[str, Function]) -> None:
        # The write is synchronous, so that no other request can run between a route's check of
        # the name or revision and the change.
        draft = self._path.with_suffix(".new")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(jsontext.encode(functions))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            raise PlatformError(500, 500, f"the change could not be saved: {error}") from None
        self.functions = functions


@contextmanager
def open_registry(folder: Path) -> Iterator[Registry]:
    """Open the folder's registry under an exclusive lock, so that only one server writes it."""
    path = folder / ".purra" / "functions.json"
    with ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            (path.parent / ".gitignore").write_text("*\n")
            lock = stack.enter_context(open(path.with_name("serve.lock"), "w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            registry = Registry(path)
        except BlockingIOError:
            message = f"Another server is running in {folder}. Stop it, or use another folder."
            raise PurraError("folder_in_use", message) from None
        except (OSError, ValueError) as error:
            message = f"Cannot keep deployments in {path}: {error}. Fix it, or use another folder."
            raise PurraError("deployments_unreadable", message) from None
        yield registry
