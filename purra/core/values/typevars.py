"""Type variables with defaults, and `TypeForm`, which `typing` has only in later Pythons."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import TypeForm as TypeForm
    from typing_extensions import TypeVar

    Output = TypeVar("Output", default=str)
    Deps = TypeVar("Deps", default=Any)
    Result = TypeVar("Result", default=Any)
else:
    from typing import TypeVar

    TypeForm = type
    Output = TypeVar("Output")
    Deps = TypeVar("Deps")
    Result = TypeVar("Result")
