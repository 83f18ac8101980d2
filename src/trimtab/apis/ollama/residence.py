"""What `ollama ps` and `ollama stop` ask: which models are loaded, and that one be unloaded."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from trimtab.apis.body import Body, Json
from trimtab.apis.ollama.replies import OllamaReply, error_shape
from trimtab.apis.ollama.routes import listed
from trimtab.apis.reply import timestamp
from trimtab.apis.route import Route, ServedModel, Unloading
from trimtab.core.durations import FOREVER, LONGEST, seconds_in
from trimtab.errors import RequestError

_STAYS = "{} stays loaded, as a server's only model does unless the server has --keep-alive"


def _running(body: Body, served: ServedModel) -> Json:
    return {"models": [_running_entry(model) for model in served.all_models() if model.loaded]}


def _running_entry(served: ServedModel) -> Json:
    return listed(served) | {
        "expires_at": timestamp(min(served.expires or FOREVER, time.time() + LONGEST)),
        "size_vram": round(served.size * served.gpu_share),
        "context_length": served.context or 0,
    }


def _asks_to_unload(fields: Mapping[str, Any]) -> bool:
    if fields.get("keep_alive") is None or any(fields.get(key) for key in ("prompt", "suffix", "messages", "images")):
        return False
    try:
        return seconds_in(fields["keep_alive"], "keep_alive") == 0
    except RequestError:
        return False


def _unload(body: Body, served: ServedModel, *, chat: bool) -> Unloading | Json:
    body.take_unread()  # Nothing is generated, so no other field can matter.
    reply = OllamaReply(served.name, chat=chat).loaded()
    if served.loaded and served.expires is None:
        body.warnings.append(_STAYS.format(served.name))
        return reply
    return Unloading(reply | {"done_reason": "unload"})


ROUTES = (
    Route("GET", "/api/ps", _running, error_shape, "The models that are loaded", needs_model=False),
    *(
        Route("POST", path, partial(_unload, chat=chat), error_shape, "", claims=_asks_to_unload, needs_model=False)
        for path, chat in (("/api/generate", False), ("/api/chat", True))
    ),
)
