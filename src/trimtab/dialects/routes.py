"""Every dialect's routes, served on one port."""

from trimtab.dialects import mistral, vllm
from trimtab.dialects.llamacpp import routes as llamacpp
from trimtab.dialects.ollama import routes as ollama
from trimtab.dialects.openai import routes as openai
from trimtab.dialects.route import Route
from trimtab.dialects.sglang import routes as sglang
from trimtab.dialects.tgi import routes as tgi

# Where two share a path, the one that claims only some bodies comes first.
ROUTES: tuple[Route, ...] = tuple(
    route for api in (openai, mistral, vllm, llamacpp, ollama, tgi, sglang) for route in api.ROUTES
)
