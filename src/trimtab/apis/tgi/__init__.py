"""Hugging Face's Text Generation Inference."""

from functools import partial

from trimtab.apis.api import Api
from trimtab.apis.openai import routes as openai
from trimtab.apis.tgi import routes
from trimtab.apis.tgi.knobs import CHAT, GENERATE
from trimtab.apis.tgi.upstream import TGI

API = Api(
    targets=(GENERATE, CHAT),
    readers={"messages": partial(openai.chat, dialect=CHAT, continues_unasked=True), "inputs": routes.generate},
    routes=routes.ROUTES,
    upstream=TGI,
    recognises=routes.is_tgi_body,
)
