"""Skips or fails a test whose real component, such as a model or a database, is missing."""

import os
from typing import NoReturn

import pytest


def unavailable(reason: str) -> NoReturn:
    """Skip the test on a laptop. In CI fail it, as a skip there would hide a broken set-up."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"CI must provide every real component: {reason}", pytrace=False)
    pytest.skip(reason)
