"""Every dialect's routes, served on one port."""

from dataclasses import replace

from trimtab.apis import mistral, vllm
from trimtab.apis.body import Body
from trimtab.apis.llamacpp import routes as llamacpp
from trimtab.apis.ollama import routes as ollama
from trimtab.apis.openai import routes as openai
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.apis.sglang import routes as sglang
from trimtab.apis.tgi import routes as tgi


def _chat(body: Body, served: ServedModel) -> Call:
    """Only llama.cpp's clients send `samplers`, as llama.vim does when it is asked for an edit."""
    return (openai.chat if body.peek("samplers") is None else llamacpp.chat)(body, served)


# Where two share a path, the one that claims only some bodies comes first.
ROUTES: tuple[Route, ...] = tuple(
    replace(route, handle=_chat) if route.handle is openai.chat else route
    for api in (openai, mistral, vllm, llamacpp, ollama, tgi, sglang)
    for route in api.ROUTES
)
