"""OpenAI's API: chat, completions and responses. Other APIs imitate the first two, with dialects of their own."""

from trimtab.apis.api import Api
from trimtab.apis.openai import embeddings, routes
from trimtab.apis.openai.knobs import CHAT, COMPLETIONS
from trimtab.apis.openai.responses import routes as responses
from trimtab.apis.openai.upstream import OpenAI
from trimtab.apis.route import with_any_of

API = Api(
    targets=(CHAT, COMPLETIONS),
    readers={"input": responses.respond, "prompt": routes.completions, "messages": routes.chat},
    routes=(*routes.ROUTES, *responses.ROUTES, *embeddings.ROUTES),
    upstream=OpenAI,
    recognises=with_any_of("input"),
)
