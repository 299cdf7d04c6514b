"""Phrases that several kinds of output share."""


def count(number: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 Run" or "2 Runs"."""
    return f"{number} {noun if number == 1 else plural or f'{noun}s'}"


def done_by(verb: str, by: object) -> str:
    """Such as "approved by ann", or only "approved" if nobody is named."""
    return f"{verb} by {by}" if by else verb
