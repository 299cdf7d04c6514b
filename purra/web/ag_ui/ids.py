"""The ids of messages, calls and interrupts. Any replica derives the same ones from a journal."""

from urllib.parse import quote, unquote

from purra.core.values.config import digest

_OURS = "purra:"
# With the thread's digest, an escaped id must still fit a store's 200 characters.
LONGEST_MESSAGE_ID = 160


def make(run_id: str, kind: str, name: object) -> str:
    """The id of something in a Run. Names such as a call's id are unique only within that Run."""
    return f"{_OURS}{_escape(run_id)}:{kind}:{name}"


def is_ours(id: str) -> bool:
    return id.startswith(_OURS)


def parse(id: str) -> tuple[str, str, str] | None:
    """The arguments that `make` was given, or None if it did not make this.

    Another spelling of an id is refused, or one request could decide one call twice.
    """
    match id.split(":", 3):
        case [_, run_id, kind, name] if make(_unescape(run_id), kind, name) == id:
            return _unescape(run_id), kind, name
    return None


def message_key(stored_session: str, message_id: str) -> str | None:
    """The key of a client's message, which keeps its id for later readers. None if it is too long.

    A key may become a Run's id. The digest keeps it apart from those of every other thread.
    """
    if len(message_id) > LONGEST_MESSAGE_ID:
        return None
    escaped = _escape(message_id)
    return _key_prefix(stored_session) + escaped if len(escaped) <= LONGEST_MESSAGE_ID else None


def message_id(stored_session: str, key: str | None) -> str | None:
    """The client's id in a `message_key`, or None if the message came some other way."""
    prefix = _key_prefix(stored_session)
    if key is None or not key.startswith(prefix):
        return None
    id = _unescape(key.removeprefix(prefix))
    return id if message_key(stored_session, id) == key else None


def _key_prefix(stored_session: str) -> str:
    return f"{digest(stored_session)}-"


def _escape(text: str) -> str:
    """Percent-encoding with a tilde, which needs none in a URL. A dot would mark a child Run."""
    quoted = quote(text, safe="", errors="surrogatepass")
    return quoted.replace("~", "%7E").replace(".", "%2E").replace("%", "~")


def _unescape(text: str) -> str:
    return unquote(text.replace("~", "%"))
