"""A search tool over the host's own index, limited to what the Run's scope may see."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from inspect import iscoroutinefunction
from itertools import islice
from typing import Any, Protocol

from purra.core.values.checks import check_count, check_type
from purra.core.values.errors import ToolError, invalid
from purra.process import callbacks
from purra.process.callbacks import MaybeAsync
from purra.tools.context import ToolContext
from purra.tools.function import FunctionTool


@dataclass(frozen=True, slots=True)
class Document:
    """One search result from a `Retriever`. The model sees each field that is not None."""

    id: str
    text: str
    source: str | None = None
    score: float | None = None


class Retriever(Protocol):
    """The interface of your own search index, for a `RetrieverTool`."""

    def retrieve(self, query: str, *, scope: Any, limit: int) -> MaybeAsync[Iterable[Document]]:
        """Return up to `limit` documents that match the query. It may be plain or async.

        `scope` is the Run's. Use it to leave out what this user or tenant may not see.
        """
        ...


class RetrieverTool(FunctionTool[..., Any]):
    """A read tool that lets the model search your documents (retrieval, or RAG).

    The model supplies only the query, and gets up to `limit` documents. `authorize(scope)` is
    called before each search. If it returns False, the model is told that the search is not
    allowed.
    """

    def __init__(
        self,
        retriever: Retriever,
        *,
        authorize: Callable[[Any], MaybeAsync[bool]],
        name: str = "search",
        description: str = "Search the documents for passages that match a query.",
        limit: int = 5,
    ) -> None:
        check_count("RetrieverTool's limit", limit, least=1)
        check_type("RetrieverTool's description", description, str, "a string")
        if not callable(getattr(retriever, "retrieve", None)):
            raise invalid(
                f"retriever must have a method retrieve(query, *, scope, limit), "
                f"unlike {retriever!r:.80}."
            )
        if not callable(authorize):
            raise invalid(f"authorize must be a function of the Run's scope, not {authorize!r}.")

        def retrieve_eagerly(
            query: str, *, scope: Any, limit: int
        ) -> MaybeAsync[Iterable[Document]]:
            # A generator or a cursor works as it is read, so read it here, off the event loop.
            found = retriever.retrieve(query, scope=scope, limit=limit)
            return list(islice(found, limit)) if isinstance(found, Iterator) else found

        is_async = iscoroutinefunction(retriever.retrieve)
        retrieve: Callable[..., Any] = retriever.retrieve if is_async else retrieve_eagerly

        async def search(ctx: ToolContext[Any], query: str) -> list[dict[str, object]]:
            if not await callbacks.call(authorize, ctx.scope):
                raise ToolError("This search is not allowed.")
            found: Iterable[Document] = await callbacks.call(
                retrieve, query, scope=ctx.scope, limit=limit
            )
            return [_as_dict(document) for document in islice(found, limit)]

        super().__init__(search, name=name, policy="read")
        self.description = description


def _as_dict(document: Document) -> dict[str, object]:
    fields = {name: getattr(document, name) for name in Document.__match_args__}
    return {name: value for name, value in fields.items() if value is not None}
