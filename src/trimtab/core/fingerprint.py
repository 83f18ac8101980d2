"""What decides a seed's text besides the request, and `system_fingerprint`, which is a short name for all of it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

Setup: TypeAlias = Mapping[str, Any]  # Plain data, by the name of each part. Slots, threads and drafts change no text.


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]


def fingerprint_of(setup: Setup) -> str:
    return f"fp_{digest(setup)}"
