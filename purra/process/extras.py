"""Importing the dependencies of an optional extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from purra.core.values.errors import PurraError


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Convert an ImportError in the block to `missing_extra`, which gives the install command."""
    try:
        yield
    except ImportError as error:
        raise PurraError(
            "missing_extra",
            f"This needs Purra's [{name}] extra ({error}). "
            f'In a clone of Purra, run: pip install ".[{name}]" '
            f'(for a wheel or a git URL: pip install "purra-ar[{name}] @ URL")',
        ) from error
