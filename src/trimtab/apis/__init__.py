"""The APIs that Trimtab speaks. Each is the module or package of its name, whose `API` holds all that is known of it.

This is the one list of them. It imports nothing, so that the command line's help can read it at no cost.
"""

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
