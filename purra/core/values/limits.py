"""Limits on the size of a Run's data, and on how often it tries again."""

from dataclasses import dataclass, fields

from purra.core.values.checks import check_count, check_seconds
from purra.core.values.errors import PurraError

MIB = 1024 * 1024
# Python copies data by recursion, at two frames a level, and allows 1,000 frames.
DEEPEST_JSON = 400
_MAY_BE_ZERO = frozenset({"repairs", "replans", "overhead_tokens"})


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Limits on the size of a Run's data, and on how many times it repeats something.

    `docs/limits.md` explains each field, and what happens when it is exceeded. To limit tokens,
    money or time, use `Budgets`.
    """

    input_bytes: int = 32 * MIB
    stream_event_bytes: int = 16 * MIB
    arguments_bytes: int = 16 * MIB
    tool_result_bytes: int = MIB
    json_depth: int = 200
    tool_attempts: int = 5
    crashes: int = 8
    repairs: int = 2
    plan_steps: int = 32
    replans: int = 2
    tree_depth: int = 8
    children: int = 16
    stop_grace_s: float = 5.0
    unread_messages: int = 1000
    queued_runs: int = 1000
    reserved_tokens: int = 16_384
    overhead_tokens: int = 1024
    image_tokens: int = 36_000
    workflow_steps: int = 50_000

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = f"Limits.{field.name}", getattr(self, field.name)
            if field.type is float:
                check_seconds(name, value, zero=True)
            else:
                check_count(name, value, least=0 if field.name in _MAY_BE_ZERO else 1)
        # Lowered and not refused, since programs and stored Runs may hold a larger number.
        object.__setattr__(self, "json_depth", min(self.json_depth, DEEPEST_JSON))


@dataclass(frozen=True, slots=True, kw_only=True)
class Retries:
    """Says how a model call is retried after an error such as a rate limit or a timeout.

    The delay starts at `backoff_s` and doubles, with jitter, up to `max_wait_s`. A provider's
    `retry_after` is honoured in full. If that is longer than `max_wait_s`, or the retries run out,
    the Run fails. With `patience_s`, a stored Run instead sleeps and keeps trying, for that many
    seconds from the first failure. See `docs/outages.md`.
    """

    max_retries: int = 3
    backoff_s: float = 0.5
    max_wait_s: float = 120.0
    patience_s: float | None = None

    def __post_init__(self) -> None:
        check_count("Retries.max_retries", self.max_retries)
        check_seconds("Retries.backoff_s", self.backoff_s, zero=True)
        check_seconds("Retries.max_wait_s", self.max_wait_s, zero=True)
        if self.patience_s is not None:
            check_seconds("Retries.patience_s", self.patience_s, zero=True)


def exceeded(what: str, limit: str, value: int) -> PurraError:
    """The error for input that is past one of the `Limits`."""
    at_ceiling = limit == "json_depth" and value == DEEPEST_JSON
    remedy = "as it cannot be raised further" if at_ceiling else f"or raise Limits({limit}=...)"
    return PurraError(
        "limit_exceeded", f"{what} is past the limit {limit} ({value}). Send less, {remedy}."
    )
