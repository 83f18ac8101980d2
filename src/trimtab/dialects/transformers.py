"""The generation settings of transformers, as a model's `generation_config.json` holds them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from trimtab.errors import KnobError
from trimtab.knobs import KNOBS, Knobs

_log = logging.getLogger(__name__)


def model_defaults(config: Mapping[str, Any]) -> Knobs:
    """Only what a model's file really sets. A value that breaks a rule is left out, with a warning."""
    values = {key: value for key, value in config.items() if key in KNOBS or key == "max_new_tokens"}
    if config.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return Knobs(**values)
    except KnobError as error:
        _log.warning("Ignoring some of the model's own settings: %s", error)
        return Knobs(**values | {fault.key: None for fault in error.faults})
