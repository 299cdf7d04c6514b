"""Describes the routes in OpenAPI 3.1, from the same types that read and write their data."""

import inspect
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
from starlette.routing import compile_path

from purra.web.endpoints import Endpoint
from purra.web.errors import STATUSES, Problem

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_ERRORS = "invalid_argument", "unauthorized", "not_found", "storage_failed", "closed", "run_too_new"
_POST_ERRORS = "limit_exceeded", "unsupported_media_type"
_EVENT = {
    "description": "One event of the stream. Its data is JSON.",
    "type": "object",
    "required": ["data"],
    "properties": {name: {"type": "string"} for name in ("id", "event", "data")},
}


def describe(title: str, endpoints: Sequence[Endpoint]) -> Json:
    bodies = [it.takes for it in endpoints if it.method == "POST"]
    types = [it for it in (Problem, *bodies, *(it.gives for it in endpoints)) if it]
    references, schemas = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    content = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip(types, references, strict=True)
    }
    paths: dict[str, Json] = {}
    for endpoint in endpoints:
        _, path, variables = compile_path(endpoint.path)
        operation = {
            "operationId": endpoint.handler.__name__,
            "description": inspect.getdoc(endpoint.handler),
            "parameters": _parameters(endpoint, list(variables)),
            "responses": _successes(endpoint, content) | _errors(endpoint, content[Problem]),
        }
        if endpoint.method == "POST" and endpoint.takes:
            operation["requestBody"] = {"required": True, "content": content[endpoint.takes]}
        paths.setdefault(path, {})[endpoint.method.lower()] = operation
    info = {"title": title, "version": "1"}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}


def _parameters(endpoint: Endpoint, variables: list[str]) -> list[Json]:
    text = {"type": "string", "minLength": 1}
    found = [{"name": name, "in": "path", "required": True, "schema": text} for name in variables]
    for name, description in endpoint.headers.items():
        found.append({"name": name, "in": "header", "description": description, "schema": text})
    if endpoint.method == "GET" and endpoint.takes:
        query = msgspec.json.schema(endpoint.takes)["$defs"][endpoint.takes.__name__]
        for name, schema in query["properties"].items():
            # A query has no null. The first choice of an optional field is its real type.
            found.append({"name": name, "in": "query", "schema": schema.get("anyOf", [schema])[0]})
    return found


def _successes(endpoint: Endpoint, content: dict[Any, Json]) -> Json:
    if endpoint.streams:
        events = {"text/event-stream": {"schema": _EVENT}}
        responses = {"200": {"description": "Server-sent events.", "content": events}}
        if "Last-Event-ID" in endpoint.headers:
            responses["204"] = {"description": "No event is left to come."}
        return responses
    body = {"content": content[endpoint.gives]} if endpoint.gives else {}
    return {str(endpoint.status): {"description": "It is done.", **body}}


def _errors(endpoint: Endpoint, content: Json) -> Json:
    codes = {*_ERRORS, *(_POST_ERRORS if endpoint.method == "POST" else ()), *endpoint.errors}
    by_status = groupby(sorted(codes, key=lambda it: (STATUSES[it], it)), STATUSES.__getitem__)
    return {
        str(status): {"description": ", ".join(group), "content": content}
        for status, group in by_status
    } | {"500": {"description": "internal_error, or another fault's code", "content": content}}
