"""Anthropic's Messages API."""

from trimtab.apis.anthropic import routes
from trimtab.apis.anthropic.knobs import MESSAGES
from trimtab.apis.anthropic.upstream import Anthropic
from trimtab.apis.api import Api

API = Api(
    targets=(MESSAGES,),
    readers={"messages": routes.create},
    routes=routes.ROUTES,
    upstream=Anthropic,
    recognises=routes.is_messages_body,
)
