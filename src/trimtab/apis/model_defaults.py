"""The knobs that a model's own files set."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from trimtab.apis.dialect import Dialect
from trimtab.apis.llamacpp.knobs import COMPLETION
from trimtab.apis.transformers import CONFIG
from trimtab.errors import KnobError
from trimtab.knobs import Knobs
from trimtab.knobs.names import parse_key

_log = logging.getLogger(__name__)


def model_defaults(config: Mapping[str, Any], sampling: Mapping[str, Any] | None = None) -> Knobs:
    """From a generation config, and a GGUF's own keys. A value that cannot be honoured is left out, with a warning."""
    # How many choices is the caller's to say, and a key such as `talker_top_k` is for a part that is not served.
    left_out = {"num_return_sequences", *(key for key in config if (parsed := parse_key(key)) and parsed.stage)}
    values = {key: value for key, value in config.items() if key not in left_out}
    return _read_leniently(CONFIG, values).over(_read_leniently(COMPLETION, sampling or {}))


def _read_leniently(dialect: Dialect, values: Mapping[str, Any]) -> Knobs:
    while values:
        try:
            knobs = dialect.read(values).knobs
        except KnobError as error:
            _log.warning("Ignoring some of the model's own settings: %s", error)
            kept = {key: value for key, value in values.items() if all(key != fault.key for fault in error.faults)}
            values = kept if len(kept) < len(values) else {}
        else:
            return knobs
    return Knobs()
