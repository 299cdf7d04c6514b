"""Finds the fields of `extra_body` that make a call cost more than its model's list price."""

from typing import Any

from purra.core.values.errors import invalid

# A field, or a field of a field, and those of its values that cost nothing extra.
_STANDARD_VALUES = {
    "service_tier": ("auto", "default", "flex", "on_demand", "standard", "standard_only"),
    "speed": ("standard",),
    "inference_geo": ("global",),
    "cache_control.ttl": ("5m",),
    "prompt_cache_options.ttl": ("30m",),
    "best_of": (1,),
    "audio": (),
    # Tools that the server runs.
    **dict.fromkeys(("web_search_options", "search_parameters", "plugins", "container"), ()),
    "mcp_servers": (),
    # Other models that the server may use instead.
    **dict.fromkeys(("models", "fallbacks"), ()),
}


def check_list_price_holds(extras: dict[str, Any]) -> None:
    """For `price="auto"`, which knows only the model and its host."""
    for path, standard in _STANDARD_VALUES.items():
        value: object = extras
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value not in (None, [], *standard):
            raise invalid(
                f"price='auto' is the model's standard price, and {path} in extra_body may cost "
                "more. Pass price=Price(input, output), with the prices that you will pay."
            )
