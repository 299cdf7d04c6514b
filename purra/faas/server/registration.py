"""The routes that create, read, update, list and delete functions.

On the platform, its `meta_service` has these routes.
"""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from purra.faas.server.bodies import read_body
from purra.faas.server.registry import Function, Registry, name_in
from purra.faas.server.replies import PlatformError, go_json, json_reply
from purra.faas.server.scheduler import InstanceScheduler
from purra.faas.server.spec import Spec, bad_parameter, decode_fields, read_spec, warnings_for
from purra.faas.spec import WARNINGS_KEY

_MAX_SPEC = 1024 * 1024

_log = logging.getLogger("purra.faas")


class RegistrationRoutes:
    def __init__(self, registry: Registry, scheduler: InstanceScheduler, folder: Path) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._folder = folder

    def routes(self, root: str) -> list[Route]:
        one = root + "/{id}"
        return [
            _route("POST", root, self._create),
            _route("GET", root, self._list),
            _route("GET", one, self._read),
            _route("PUT", one, self._update),
            _route("DELETE", one, self._delete),
        ]

    async def _create(self, request: Request) -> object:
        fields = await _fields(request)
        spec = read_spec(fields)

        def check_is_new() -> None:
            if spec.name in self._registry.functions:
                message = "the function name already exists. rename your function"
                raise PlatformError(500, 4101, message)

        function = await self._store(spec, fields, check_is_new)
        return {"code": 0, "message": "SUCCESS", "function": function}

    async def _read(self, request: Request) -> object:
        return {
            "code": 0,
            "message": "SUCCESS",
            "function": self._find_function(request).describe(),
        }

    async def _update(self, request: Request) -> object:
        fields = await _fields(request)
        old = self._find_function(request)
        kept: dict[str, object] = {  # as on the platform, if the update leaves them out
            "runtime": old.spec.runtime,
            "extendedHandler": old.spec.extended_handler,
            "extendedTimeout": old.spec.extended_timeout,
        }
        spec = read_spec(kept | fields | {"name": old.spec.name})

        def check_can_replace() -> None:
            if fields.get("revisionId") != self._find_function(request).revision:
                raise PlatformError(500, 4134, "revisionID is not the same")
            if spec.runtime != old.spec.runtime:
                raise bad_parameter("runtime cannot be changed")

        function = await self._store(spec, fields, check_can_replace)
        return {"code": 0, "message": "", "result": function}

    async def _delete(self, request: Request) -> object:
        self._registry.remove(self._find_function(request).spec.name)
        return {}

    async def _list(self, request: Request) -> object:
        query = request.query_params
        try:
            index, size = int(query.get("pageIndex", 1)), int(query.get("pageSize", 1000))
        except ValueError:
            index = size = 0
        if index < 1 or size < 1:
            raise bad_parameter("pageIndex and pageSize must be positive whole numbers")
        functions = self._registry.functions
        found = [each for name, each in functions.items() if query.get("name", "") in name]
        page = [each.describe() for each in found[(index - 1) * size : index * size]]
        return {"code": 0, "message": "", "result": {"functions": page, "total": len(found)}}

    def _find_function(self, request: Request) -> Function:
        identifier = request.path_params["id"]
        name = name_in(identifier)
        kind = "faas" if request.method == "PUT" else request.query_params.get("kind")
        if name not in self._registry.functions or (name == identifier and kind != "faas"):
            raise PlatformError(
                404, 4115, f"function [{name}] is not found. check input parameters"
            )
        return self._registry.functions[name]

    async def _store(
        self, spec: Spec, fields: dict[str, object], check: Callable[[], None]
    ) -> object:
        check()
        warnings = await self._scheduler.check_imports(spec)
        check()  # another request may have got in during the import
        function = self._registry.put(spec).describe()
        warnings += warnings_for(spec, fields, self._folder)
        for warning in warnings:
            _log.warning("%s: %s", spec.name, warning)
        return function | {WARNINGS_KEY: warnings} if warnings else function


async def _fields(request: Request) -> dict[str, object]:
    body, size = await read_body(request, _MAX_SPEC)
    if size > _MAX_SPEC:
        raise bad_parameter(f"limit_exceeded: a function spec takes at most {_MAX_SPEC} bytes")
    return decode_fields(body)


def _route(method: str, path: str, answer: Callable[[Request], Awaitable[object]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            return json_reply(go_json(await answer(request)))
        except PlatformError as error:
            return json_reply(error.body(), 500 if method == "PUT" else error.status)

    return Route(path, endpoint, methods=[method])
