"""What a model charges for its tokens."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from purra.core.values import money
from purra.core.values.checks import check_count, check_type
from purra.core.values.errors import invalid
from purra.core.values.money import Amount


class Rates(NamedTuple):
    """The price of one token of each kind, in the units of `money.py`."""

    input: int
    output: int
    cached_input: int
    cache_write: int


@dataclass(frozen=True)
class Price:
    """What a model charges for a million tokens. Give it to a gateway as `price`.

    `cached_input` and `cache_write` default to the price of `input`. `tiers` maps a number of
    tokens to the `Price` of any call whose input is larger than that. See `docs/money.md`.
    """

    input: Decimal
    output: Decimal
    _: KW_ONLY
    cached_input: Decimal | None = None
    cache_write: Decimal | None = None
    tiers: tuple[tuple[int, "Price"], ...] = ()

    if TYPE_CHECKING:

        def __init__(
            self,
            input: Amount,
            output: Amount,
            *,
            cached_input: Amount | None = None,
            cache_write: Amount | None = None,
            tiers: Mapping[int, "Price"] | tuple[tuple[int, "Price"], ...] = (),
        ) -> None: ...

    def __post_init__(self) -> None:
        for name in Rates._fields:
            if (value := getattr(self, name)) is not None or name in ("input", "output"):
                object.__setattr__(self, name, money.check_amount(f"Price.{name}", value))
        object.__setattr__(self, "tiers", _check_tiers(self.tiers))

    def _rates_for(self, input_tokens: int) -> Rates:
        reached = [price for above, price in self.tiers if input_tokens > above]
        return (reached[-1] if reached else self)._rates

    def _highest_rates(self, most_input_tokens: int) -> tuple[int, int]:
        """The most that a token of input, and one of output, can cost in a call up to that size."""
        tiers = [self._rates, *(it._rates for above, it in self.tiers if most_input_tokens > above)]
        input = max(max(it.input, it.cached_input, it.cache_write) for it in tiers)
        return input, max(it.output for it in tiers)

    @cached_property
    def _rates(self) -> Rates:
        amounts = (getattr(self, name) for name in Rates._fields)
        per_million = (money.to_units(self.input if it is None else it) for it in amounts)
        return Rates._make(-(-units // 1_000_000) for units in per_million)


def _check_tiers(given: object) -> tuple[tuple[int, Price], ...]:
    try:
        tiers = dict(given)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        example = "{200_000: Price('6', '22.50')}"
        raise invalid(f"Price.tiers must be a dict like {example}, not {given!r:.80}.") from None
    for above, price in tiers.items():
        check_count("A key of Price.tiers", above, least=1)
        check_type("A value of Price.tiers", price, Price, "a Price")
        if price.tiers:
            raise invalid("A tier cannot have tiers of its own. List them all in the first Price.")
    return tuple(sorted(tiers.items()))
