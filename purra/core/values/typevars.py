"""Type variables with defaults, which `typing` has only from Python 3.13."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Output = TypeVar("Output", default=str)
    Deps = TypeVar("Deps", default=Any)
else:
    from typing import TypeVar

    Output = TypeVar("Output")
    Deps = TypeVar("Deps")
