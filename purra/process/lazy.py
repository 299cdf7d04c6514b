"""Lazy imports of a package's names, which keep `import purra` fast."""

from collections.abc import Callable, Mapping
from importlib import import_module


def on_first_use(package: str, submodules: Mapping[str, str]) -> Callable[[str], object]:
    """Return a module `__getattr__` that imports each name from its submodule of `package`."""

    def load(name: str) -> object:
        if name not in submodules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{submodules[name]}"), name)

    return load
