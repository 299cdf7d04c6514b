"""An API key that is fetched from a function before each call."""

from collections.abc import Awaitable, Callable

from purra.core.values.errors import ModelError, causes
from purra.models.http.endpoint import is_header_value
from purra.process import callbacks

KeyFunction = Callable[[], str | Awaitable[str]]


class KeySource:
    """Calls the application's key function. Its errors never quote a key or an exception's text."""

    def __init__(self, function: KeyFunction) -> None:
        self._function = function

    async def fetch(self) -> str:
        """Return the current key, which may be empty, or raise `authentication_failed`."""
        retryable = False
        try:
            key = await callbacks.call(self._function)
        except Exception as error:
            problem = f"raised {type(error).__name__}. Call it yourself to see the message"
            # It probably asks a token service, which may be back by the next attempt.
            retryable = any(isinstance(cause, OSError) for cause in causes(error))
        else:
            if not isinstance(key, str):
                problem = f"must return a string, not {type(key).__name__}"
            elif not is_header_value(key):
                problem = "must return printable ASCII text, to go in a header"
            else:
                return key.strip()
        message = f"The api_key function {problem}."
        raise ModelError("authentication_failed", message, retryable=retryable)
