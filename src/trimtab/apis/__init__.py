"""The APIs that Trimtab speaks. Each is the module or package of its name, whose `API` holds all that is known of it.

This is the one list of them. It loads an API only when asked for it, so that commands start quickly.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from trimtab.errors import bad_field

if TYPE_CHECKING:
    from trimtab.apis.api import Api

# Each API's name, and whether a gateway can stand in front of it. Where a body could be several APIs', the first wins.
_APIS = {
    "trimtab": False,
    "openai": True,
    "anthropic": True,
    "vllm": True,
    "sglang": True,
    "tgi": True,
    "ollama": True,
    "llamacpp": True,
    "mistral": False,
    "transformers": False,
}

API_NAMES = tuple(_APIS)
# The hosted APIs come last, since they are the choice for a server that has no entry of its own.
UPSTREAM_NAMES = tuple(sorted(filter(_APIS.get, _APIS), key=lambda name: name in ("openai", "anthropic")))


def api_named(name: str, argument: str = "dialect") -> Api:
    if not isinstance(name, str) or name not in API_NAMES:
        raise bad_field(argument, name, f"must be one of {', '.join(API_NAMES)}")
    api: Api = import_module(f"{__name__}.{name}").API
    return api
