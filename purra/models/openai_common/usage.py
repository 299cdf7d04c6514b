"""Parses the token counts that OpenAI and compatible servers report."""

import msgspec

from purra.core.values.model import Usage


class Details(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class WireUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    prompt_cache_hit_tokens: int | None = None


def read_usage(usage: WireUsage) -> Usage | None:
    """Convert to a `Usage`, or to None if the counts are missing or cannot be right."""
    prompt, completion, total = usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
    if prompt is None or (completion is None and total is None):
        return None
    # xAI and Gemini count reasoning in the total alone.
    generation = max(completion or 0, (total or 0) - prompt)
    # All zeros is how several servers say that they did not count.
    if min(prompt, completion or 0) < 0 or prompt + generation == 0:
        return None
    reasoning = (usage.completion_tokens_details or Details()).reasoning_tokens
    cached = (usage.prompt_tokens_details or Details()).cached_tokens
    if reasoning is not None and reasoning > generation:
        generation += reasoning
    return Usage(
        input_tokens=prompt,
        generation_tokens=generation,
        reasoning_tokens=reasoning,
        cached_input_tokens=usage.prompt_cache_hit_tokens if cached is None else cached,
    )
