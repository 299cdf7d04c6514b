"""Validates a function's spec as the platform does, but with defaults for more of its fields."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from purra.core.values import jsontext
from purra.faas.server import cluster_only
from purra.faas.server.replies import PlatformError

_NAME = re.compile(r"0@[A-Za-z0-9]{1,16}@(?!-)[A-Za-z0-9.-]{1,128}(?<!-)")
_COUNT = re.compile(r"[0-9]{1,9}")
_COUNTS = "minInstance", "maxInstance", "concurrentNum"
# The fields that describe the hooks, and the keys that the platform reads in each.
HOOK_FIELDS = "extendedHandler", "extendedTimeout"
_HOOKS = "initializer", "pre_stop"
_MAX_PRE_STOP_S = 180
# A cluster's default is 0, which stops the hook as it starts. Here it gets a warning, and time.
_DEFAULT_PRE_STOP_S = 10


class Spec(msgspec.Struct, frozen=True, rename="camel"):
    name: str = ""
    runtime: str = ""
    handler: str = ""
    description: str = ""
    kind: str = "faas"
    cpu: int = 300
    memory: int = 128
    timeout: int = 600
    storage_type: str = "local"
    code_path: str = ""
    enable_session_ctx: bool = False
    environment: dict[str, str] = {}
    min_instance: str = "0"
    max_instance: str = "100"
    concurrent_num: str = "100"
    extended_handler: dict[str, str | None] = {}
    extended_timeout: dict[str, int | None] = {}

    @property
    def entries(self) -> dict[str, str]:
        """The `module.function` of the handler and of each hook, in the platform's load order."""
        named = self.extended_handler | {"handler": self.handler}
        roles = "initializer", "handler", "pre_stop"
        return {role: named[role] or "" for role in roles if named.get(role) or role == "handler"}

    @property
    def initializer_timeout_s(self) -> int:
        seconds = self.extended_timeout.get("initializer", 30) or 0
        return seconds if 0 < seconds <= 3600 else 300  # a cluster falls back on this too

    @property
    def pre_stop_timeout_s(self) -> int:
        return self.extended_timeout.get("pre_stop") or _DEFAULT_PRE_STOP_S

    def entry_file(self, entry: str, folder: Path) -> Path:
        module = entry.rpartition(".")[0]
        return folder / self.code_path / f"{module.replace('.', '/')}.py"

    def entry_files(self, folder: Path) -> dict[str, tuple[str, str]]:
        """The file and the function's name of each entry."""
        return {
            role: (str(self.entry_file(entry, folder)), entry.rpartition(".")[2])
            for role, entry in self.entries.items()
        }


_FIELDS = *msgspec.to_builtins(Spec()), *cluster_only.FIELDS, "revisionId"
_SPELLINGS = {name.lower(): name for name in _FIELDS}


def decode_fields(body: bytes) -> dict[str, object]:
    try:
        fields = jsontext.decode(body)
    except ValueError as error:
        raise PlatformError(
            400, 130600, "unexpected EOF" if _is_truncated(body) else str(error)
        ) from None
    if not isinstance(fields, dict):
        raise PlatformError(400, 130600, "the spec is not a JSON object")
    # Go matches a field's name in any case, and ignores a null.
    return {
        str(_SPELLINGS.get(key.lower(), key)): value
        for key, value in fields.items()
        if value is not None
    }


def _is_truncated(body: bytes) -> bool:
    try:
        msgspec.json.decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        return "truncated" in str(error)
    return False


def read_spec(fields: dict[str, object]) -> Spec:
    # The platform takes an empty count to mean the default.
    stated = {key: value for key, value in fields.items() if key not in _COUNTS or value != ""}
    try:
        spec = msgspec.convert(stated, Spec)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise PlatformError(400, 130600, str(error)) from None
    for problem in _problems(spec):
        raise bad_parameter(problem)
    return spec


def bad_parameter(problem: str) -> PlatformError:
    return PlatformError(400, 4104, f"{problem}. check input parameters")


def _problems(spec: Spec) -> Iterator[str]:
    for field in "name", "runtime", "timeout":
        if not getattr(spec, field):
            yield f"FunctionBasicInfo.{field}: non zero value required"
    if not _NAME.fullmatch(spec.name):
        yield "name must be 0@<1-16 letters or digits>@<1-128 letters, digits, dots or hyphens>"
    if not spec.runtime.startswith("python3"):
        yield "runtime must be python3.x, as ar serve runs only Python handlers"
    if not 0 < spec.timeout < 2**31:
        yield f"timeout not in range [1, {2**31 - 1}]"
    if not 300 <= spec.cpu <= 16000:
        yield "CPU not in range [300, 16000]"
    if spec.memory < 128:
        yield "memory must be at least 128"
    if len(spec.handler) > 64:
        yield "handler is longer than 64 characters"
    counts = spec.min_instance, spec.max_instance, spec.concurrent_num
    if not all(map(_COUNT.fullmatch, counts)) or 0 in map(int, counts[1:]):
        yield "minInstance must be a whole number, maxInstance and concurrentNum positive ones"
    if not all(name and "=" not in name for name in spec.environment):
        yield "environment has a name that is empty or holds an equals sign"
    if "pre_stop" in spec.extended_handler and not 0 <= spec.pre_stop_timeout_s <= _MAX_PRE_STOP_S:
        yield f"extendedTimeout.pre_stop not in range [0, {_MAX_PRE_STOP_S}]"


def warnings_for(spec: Spec, fields: dict[str, object], folder: Path) -> Iterator[str]:
    """Warn of what would fail on a real cluster or here, and of what only a cluster acts on."""
    required = [key for key in ("timeout", "cpu", "memory") if key not in fields]
    needed_to_run = [
        key for key in ("kind", "handler", "storageType", "codePath") if not fields.get(key)
    ]
    if required or needed_to_run:
        outcome = "refuse this spec" if required else "not run this function"
        yield f"a cluster would {outcome}, which lacks {', '.join(required + needed_to_run)}."
    for role, entry in spec.entries.items():
        if "." not in entry:
            yield f"calls will fail, as {role} {entry!r} is not of the form module.function."
        elif not os.path.isfile(file := spec.entry_file(entry, folder)):
            yield f"calls will fail, as {role} {entry!r} needs the file {file}."
    yield from _hook_warnings(spec)
    yield from cluster_only.warnings_for(fields)


def _hook_warnings(spec: Spec) -> Iterator[str]:
    tables: tuple[Mapping[str, object], ...] = spec.extended_handler, spec.extended_timeout
    for field, hooks in zip(HOOK_FIELDS, tables, strict=True):
        if unknown := [key for key, value in hooks.items() if value and key not in _HOOKS]:
            yield (
                f"{field} has {unknown!r:.200}, which is ignored here and on a cluster. "
                f"Its keys are {' and '.join(_HOOKS)}."
            )
    if "pre_stop" in spec.entries and not spec.extended_timeout.get("pre_stop"):
        yield (
            f"pre_stop gets {_DEFAULT_PRE_STOP_S} s here, but a cluster would cut it off at once. "
            "Set extendedTimeout.pre_stop."
        )
