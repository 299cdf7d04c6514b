"""Amounts of money.

The host gives and gets `Decimal`s. The engine counts in whole *units* of 10^-18, so that its sums
are exact whatever precision the host has set for `decimal`.
"""

from decimal import Decimal, InvalidOperation

from purra.core.values.errors import invalid

Amount = Decimal | str | int

PLACES = 18
_UNITS_IN_ONE: int = 10**PLACES
_LARGEST = 10**15
_MOST_PLACES = 100


def check_amount(name: str, value: object) -> Decimal:
    """The amount that a caller has given, as a `Decimal`."""
    if isinstance(value, float):
        raise invalid(
            f"{name} cannot be a float, which is not exact. Write it as a string: "
            f"'{float(value)!r}'."
        )
    amount = _parse(value)
    if amount is None or not amount.is_finite():
        raise invalid(
            f"{name} must be an amount such as '2.50', with no currency sign or comma, "
            f"not {value!r:.80}."
        )
    if amount < 0:
        raise invalid(f"{name} cannot be negative, and is {amount!s:.80}.")
    if amount > _LARGEST or int(amount.as_tuple().exponent) < -_MOST_PLACES:
        raise invalid(f"{name} must be at most 10^15, with at most {_MOST_PLACES} decimal places.")
    return amount if amount else Decimal(0)


def _parse(value: object) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, Amount):
        return None
    try:
        return Decimal(value)
    except InvalidOperation:
        return None


def to_units(amount: Decimal) -> int:
    """It rounds down, so that a ceiling is never raised."""
    numerator, denominator = amount.as_integer_ratio()
    return numerator * _UNITS_IN_ONE // denominator


def from_units(units: int) -> Decimal:
    """The amount, with no zeros at the end of its decimal places."""
    whole, part = divmod(abs(units), _UNITS_IN_ONE)
    return Decimal(f"{'-' * (units < 0)}{whole}.{part:0{PLACES}}".rstrip("0"))


def add(*amounts: Decimal) -> Decimal:
    return from_units(sum(map(to_units, amounts)))


def as_text(amount: Decimal | int | None) -> str:
    """In plain notation. Left to itself, a small `Decimal` prints as `5E-7`."""
    return f"{amount:f}" if isinstance(amount, Decimal) else str(amount)
