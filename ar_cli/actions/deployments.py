"""`ar deploy` and `ar functions`: register, list, show and delete the functions of a server."""

import asyncio
import json

from ar_cli.exits import as_usage_error
from ar_cli.input.piped import read_stdin
from ar_cli.output.console import Console
from ar_cli.output.tables import table
from purra.faas import FaasClient, read_spec
from purra.faas.masking import mask_record
from purra.faas.spec import read_piped_spec

_COLUMNS = {
    "NAME": "name",
    "VERSION": "versionNumber",
    "RUNTIME": "runtime",
    "HANDLER": "handler",
    "URN": "functionVersionUrn",
}


def deploy_spec(
    console: Console,
    client: FaasClient,
    source: str,
    *,
    max_bytes: int,
    update: bool,
    quiet: bool,
    as_json: bool,
) -> None:
    with as_usage_error(console):
        if source == "-":
            spec = read_piped_spec(read_stdin(console, max_bytes), max_bytes)
        else:
            spec = read_spec(source, max_bytes=max_bytes)
    urn = asyncio.run(client.deploy(spec, update=update))
    if as_json:
        console.write_json({"functionVersionUrn": urn})
    else:
        console.write_line(urn if quiet else f"Deployed. functionVersionUrn: {urn}")


def list_functions(console: Console, client: FaasClient, *, as_json: bool) -> None:
    functions = asyncio.run(client.list_functions())
    if as_json:
        console.write_json(mask_record(functions))
    elif not functions:
        console.note("The server has no functions. `ar deploy` registers one.")
    else:
        rows = [[str(it.get(key) or "") for key in _COLUMNS.values()] for it in functions]
        console.write_lines(table(list(_COLUMNS), rows))


def show_function(console: Console, client: FaasClient, name: str, *, as_json: bool) -> None:
    record = mask_record(asyncio.run(client.get_function(name)))
    if as_json:
        console.write_json(record)
        return
    # A cluster sends some fifty fields, and most are empty.
    keys = dict.fromkeys([*_COLUMNS.values(), *record])
    for key in keys:
        if not _is_empty(value := record.get(key)):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            console.write_line(f"{key}: {text}")


def delete_function(console: Console, client: FaasClient, name: str, *, as_json: bool) -> None:
    deleted = asyncio.run(client.delete_function(name))
    if as_json:
        console.write_json({"name": deleted, "deleted": True})
    else:
        console.write_line(f"Deleted {deleted}.")


def _is_empty(value: object) -> bool:
    if isinstance(value, dict):
        return all(not item or _is_empty(item) for item in value.values())
    return value in (None, "", [])
