"""Reads labels as a person writes them, `tenant=acme`, and checks that a store can find them."""

from collections.abc import Iterable, Mapping

from purra.core.values.errors import PurraError, invalid
from purra.core.values.labels import check_labels
from purra.repositories.abilities import has_labels
from purra.repositories.labels import SupportsLabels
from purra.repositories.protocol import RunRepository


def read_labels(option: str, texts: Iterable[str]) -> dict[str, str]:
    """Raises `invalid_argument`, which names the `option`, or `limit_exceeded`."""
    labels: dict[str, str] = {}
    for text in texts:
        name, _, value = text.partition("=")
        if not name or not value:
            raise invalid(f"{option} must be NAME=VALUE, not {text!r:.80}.")
        if labels.setdefault(name, value) != value:
            raise invalid(f"{option} gives {name!r:.80} two values. A label has one.")
    return check_labels(labels)


def labelled(repository: RunRepository, wanted: Mapping[str, str]) -> SupportsLabels | None:
    """The repository, if it keeps labels. If not, and any are `wanted`: `capability_missing`."""
    if has_labels(repository):
        return repository
    if wanted:
        raise PurraError(
            "capability_missing",
            "The repository has no labels to find Runs by. Use one of Purra's own, or give it "
            "SupportsLabels.",
        )
    return None
