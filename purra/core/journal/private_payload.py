"""The base of the payloads in `private_events.py` and `workflow_events.py`."""

from typing import ClassVar

from purra.core.journal.public_events import Payload


class PrivatePayload(Payload, frozen=True, omit_defaults=True):
    """A field that has its default value is not stored."""

    public: ClassVar[bool] = False
