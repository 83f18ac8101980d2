"""llama.cpp's server."""

from trimtab.apis.api import Api
from trimtab.apis.llamacpp import routes
from trimtab.apis.llamacpp.knobs import CHAT, COMPLETION, INFILL
from trimtab.apis.llamacpp.upstream import LlamaCpp
from trimtab.apis.route import with_any_of

API = Api(
    targets=(COMPLETION, INFILL, CHAT),
    readers={"input_prefix": routes.infill, "messages": routes.chat, "prompt": routes.completion},
    routes=routes.ROUTES,
    upstream=LlamaCpp,
    recognises=with_any_of(
        *("n_predict", "samplers", "n_probs", "n_keep", "cache_prompt", "id_slot", "repeat_last_n"),
        *("input_prefix", "input_suffix"),
    ),
)
