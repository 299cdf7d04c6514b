"""Damaged journals of workflows alone, which are few among the others."""

from functools import partial

from tests.fuzz import journals

target = partial(journals.target, only="booking")
