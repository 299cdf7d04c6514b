"""Validates a function's spec as the platform does, but with defaults for more of its fields."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from purra.core.values import jsontext
from purra.faas.server.replies import PlatformError

_NAME = re.compile(r"0@[A-Za-z0-9]{1,16}@(?!-)[A-Za-z0-9.-]{1,128}(?<!-)")
_COUNT = re.compile(r"[0-9]{1,9}")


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

    def entry_file(self, folder: Path) -> Path:
        module = self.handler.rpartition(".")[0]
        return folder / self.code_path / f"{module.replace('.', '/')}.py"


def decode_fields(body: bytes) -> dict[str, object]:
    try:
        fields = jsontext.decode(body)
    except ValueError as error:
        raise PlatformError(
            400, 130600, "unexpected EOF" if _is_truncated(body) else str(error)
        ) from None
    if not isinstance(fields, dict):
        raise PlatformError(400, 130600, "the spec is not a JSON object")
    return {key: value for key, value in fields.items() if value is not None}  # Go ignores a null


def _is_truncated(body: bytes) -> bool:
    try:
        msgspec.json.decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        return "truncated" in str(error)
    return False


def read_spec(fields: dict[str, object]) -> Spec:
    try:
        spec = msgspec.convert(fields, Spec)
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


def warnings_for(spec: Spec, fields: dict[str, object], folder: Path) -> Iterator[str]:
    """Warn if the spec would fail on a real cluster, or if its handler's file is missing."""
    required = [key for key in ("timeout", "cpu", "memory") if key not in fields]
    needed_to_run = [
        key for key in ("kind", "handler", "storageType", "codePath") if not fields.get(key)
    ]
    if required or needed_to_run:
        outcome = "refuse this spec" if required else "not run this function"
        yield f"a cluster would {outcome}, which lacks {', '.join(required + needed_to_run)}."
    if not os.path.isfile(entry := spec.entry_file(folder)):
        yield f"calls will fail, as handler {spec.handler!r} needs the file {entry}."
