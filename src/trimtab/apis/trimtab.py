"""Trimtab's own names, with no other API's defaults. It has no route, so prompts come in OpenAI's form."""

from __future__ import annotations

from trimtab.apis.api import Api
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai.routes import readers_for
from trimtab.apis.prompts import CHAT_PARTS, PREDICTION, SCORING_PARTS, SUFFIX, TEMPLATE_PARTS, TEXT_PARTS
from trimtab.apis.rows import same
from trimtab.knobs import KNOBS

TRIMTAB = Dialect(
    "trimtab",
    "Trimtab",
    rows=same(*KNOBS),
    prompt_rows=(*CHAT_PARTS, *TEMPLATE_PARTS, *TEXT_PARTS, *SCORING_PARTS, SUFFIX, PREDICTION),
    derived=lambda knobs: {key: value for key, value in knobs.to_dict().items() if key not in KNOBS},
    has_stages=True,
)
API = Api(targets=(TRIMTAB,), readers=readers_for(TRIMTAB, TRIMTAB))
