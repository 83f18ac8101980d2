"""SGLang's own API, and its imitations of OpenAI's."""

from functools import partial

from trimtab.apis.api import Api
from trimtab.apis.openai import routes as openai
from trimtab.apis.route import with_any_of
from trimtab.apis.sglang import routes
from trimtab.apis.sglang.knobs import CHAT, COMPLETIONS, GENERATE
from trimtab.apis.vllm.upstream import SelfHosted


class SGLang(SelfHosted):
    server = "sglang"
    health_path = openai.MODELS_PATH  # Its /health generates a token.
    reserved_tokens = 8  # With room for its drafts.


API = Api(
    targets=(GENERATE, CHAT, COMPLETIONS),
    readers={
        "messages": partial(openai.chat, dialect=CHAT),
        "prompt": routes.completions,
        "input_ids": routes.generate,
        "text": routes.generate,
    },
    routes=routes.ROUTES,
    upstream=SGLang,
    recognises=with_any_of("sampling_params", "input_ids", "text"),
)
