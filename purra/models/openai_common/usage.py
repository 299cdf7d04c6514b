"""Parses the token counts that OpenAI and compatible servers report."""

import msgspec

from purra.core.values.model import Usage


class Details(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_creation_tokens: int | None = None  # LiteLLM
    cache_creation_input_tokens: int | None = None  # Qwen
    reasoning_tokens: int | None = None


class WireUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    # Anthropic's names, which proxies pass on.
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


def read_usage(usage: WireUsage) -> Usage | None:
    """Convert to a `Usage`, or to None if the counts are missing or cannot be right."""
    prompt, completion, total = usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
    if prompt is None or (completion is None and total is None):
        return None
    if min(prompt, completion or 0) < 0:
        return None
    reasoning = (usage.completion_tokens_details or Details()).reasoning_tokens
    cached, written = _cache_counts(usage)
    in_cache = (cached or 0) + (written or 0)
    # A proxy for Claude may leave the cache out of the prompt, and perhaps out of the total too.
    is_in_total_alone = total == prompt + in_cache + (completion or 0) and in_cache != reasoning
    if in_cache > prompt or (completion is not None and is_in_total_alone):
        prompt += in_cache
    # xAI and Gemini count reasoning in the total alone.
    generation = max(completion or 0, (total or 0) - prompt)
    # All zeros is how several servers say that they did not count.
    if prompt + generation == 0:
        return None
    if reasoning is not None and reasoning > generation:
        generation += reasoning
    return Usage(
        input_tokens=prompt,
        generation_tokens=generation,
        reasoning_tokens=reasoning,
        cached_input_tokens=cached,
        cache_write_tokens=written,
    )


def _cache_counts(usage: WireUsage) -> tuple[int | None, int | None]:
    """The tokens that were read from the cache, and those that were written to it."""
    details = usage.prompt_tokens_details or Details()
    read = details.cached_tokens, usage.prompt_cache_hit_tokens, usage.cache_read_input_tokens
    written = (
        details.cache_write_tokens,
        details.cache_creation_tokens,
        details.cache_creation_input_tokens,
        usage.cache_creation_input_tokens,
    )
    return _largest(read), _largest(written)


def _largest(counts: tuple[int | None, ...]) -> int | None:
    """A server may give one count under several names, and leave some of them at zero."""
    return max((count for count in counts if count is not None and count >= 0), default=None)
