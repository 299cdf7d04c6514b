"""The arguments of a `flow.step`. A replay must repeat them, apart from those out of `deps`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from purra.workflow import values


class StepArguments:
    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        while isinstance(function, partial):
            args, kwargs = (*function.args, *args), function.keywords | kwargs
            function = function.func
        self._args, self._kwargs = args, kwargs

    def taken_from(self, deps: object) -> tuple[str | int, ...]:
        """The positions and names of those that are `deps`, or a part of it."""
        if deps is None:
            return ()
        parts = _parts_of(deps)
        named: list[tuple[str | int, object]] = [*enumerate(self._args), *self._kwargs.items()]
        return tuple(name for name, it in named if id(it) in parts)

    def digest(self, left_out: tuple[str | int, ...]) -> str:
        if not left_out:
            return values.digest((self._args, self._kwargs))
        args = [None if index in left_out else it for index, it in enumerate(self._args)]
        kwargs = {name: None if name in left_out else it for name, it in self._kwargs.items()}
        return values.digest((args, kwargs))


def _parts_of(deps: Any) -> set[int]:
    """The ids of `deps` and of what it holds, less the small values that Python shares."""
    if isinstance(deps, Mapping):
        parts = list(deps.values())
    elif isinstance(deps, tuple):
        parts = list(deps)
    else:
        names = (*getattr(deps, "__dict__", ()), *getattr(type(deps), "__slots__", ()))
        parts = [getattr(deps, name, None) for name in names]
    shared = (
        it for it in parts if isinstance(it, int | float) or (isinstance(it, str) and len(it) < 2)
    )
    return {id(deps), *map(id, parts)} - set(map(id, shared))
