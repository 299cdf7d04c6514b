"""What every command has without declaring it: `-v`, and a description that is not cut short."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import typer

from ar_cli.exits import log_requests

VERBOSE_HELP = "Log the HTTP requests of deploy, exec and functions."


def complete_commands(group: typer.Typer) -> None:
    """Call it once, when the group has all its commands and groups."""
    for command in group.registered_commands:
        assert command.callback is not None
        # Typer wraps a description that it is given, and cuts one that it takes from a docstring.
        summary = (inspect.getdoc(command.callback) or "").partition("\n\n")[0]
        command.short_help = command.short_help or summary
        command.callback = _with_verbose(command.callback)
    for entry in group.registered_groups:
        child = entry.typer_instance
        assert child is not None
        entry.short_help = child.info.help
        child.callback()(_with_verbose(lambda: None))
        complete_commands(child)


def _with_verbose(callback: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*, verbose: bool, **options: Any) -> Any:
        if verbose:
            log_requests()
        return callback(**options)

    signature = inspect.signature(callback)
    # It is listed only by the commands that have requests to log.
    is_hidden = "server" not in signature.parameters
    hint = Annotated[bool, typer.Option("-v", "--verbose", help=VERBOSE_HELP, hidden=is_hidden)]
    added = inspect.Parameter(
        "verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=hint
    )
    # Typer reads a command's name, help and options from these.
    wrapper.__name__, wrapper.__doc__ = callback.__name__, callback.__doc__
    wrapper.__annotations__ = get_type_hints(callback, include_extras=True) | {"verbose": hint}
    parameters = [*signature.parameters.values(), added]
    vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)
    return wrapper
