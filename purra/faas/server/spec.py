"""A function's spec: what the platform checks, and what this server lets a spec leave out."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from purra.core.values import jsontext
from purra.faas.server.replies import Refusal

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
        raise Refusal(400, 130600, "unexpected EOF" if _is_cut(body) else str(error)) from None
    if not isinstance(fields, dict):
        raise Refusal(400, 130600, "the spec is not a JSON object")
    return {key: value for key, value in fields.items() if value is not None}  # as Go reads null


def _is_cut(body: bytes) -> bool:
    try:
        msgspec.json.decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        return "truncated" in str(error)
    return False


def read_spec(fields: dict[str, object]) -> Spec:
    try:
        spec = msgspec.convert(fields, Spec)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refusal(400, 130600, str(error)) from None
    for fault in _faults(spec):
        raise bad_parameter(fault)
    return spec


def bad_parameter(fault: str) -> Refusal:
    return Refusal(400, 4104, f"{fault}. check input parameters")


def _faults(spec: Spec) -> Iterator[str]:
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
    refused = [key for key in ("timeout", "cpu", "memory") if key not in fields]
    unrun = [key for key in ("kind", "handler", "storageType", "codePath") if not fields.get(key)]
    if refused or unrun:
        fate = "refuse this spec" if refused else "not run this function"
        yield f"a cluster would {fate}, which lacks {', '.join(refused + unrun)}."
    if not os.path.isfile(entry := spec.entry_file(folder)):
        yield f"calls will fail, as handler {spec.handler!r} needs the file {entry}."
