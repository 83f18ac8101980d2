"""Ollama's own API, which has more knobs than its /v1."""

from trimtab.apis.api import Api
from trimtab.apis.ollama import embeddings, residence, routes
from trimtab.apis.ollama.knobs import CHAT, GENERATE
from trimtab.apis.ollama.upstream import Ollama
from trimtab.apis.route import with_any_of

API = Api(
    targets=(GENERATE, CHAT),
    readers={"messages": routes.chat, "prompt": routes.generate},
    routes=(*routes.ROUTES, *embeddings.ROUTES, *residence.ROUTES),
    upstream=Ollama,
    recognises=with_any_of("options", "num_predict", "num_ctx", "format", "think", "raw", "system"),
)
