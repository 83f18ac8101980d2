"""The fields by which a body says who is asking. They mean the same on every route."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from trimtab.core.callers import Caller

_USER_FIELDS = ("user", "safety_identifier")
_USER_HOLDERS = ("metadata",)  # With a `user_id` inside.
END_USER_FIELDS = (*_USER_FIELDS, *_USER_HOLDERS)
_SALT_FIELDS = ("cache_salt", "extra_key")  # The second is SGLang's.
# Some clients can put an extra field only among the knobs, and the playground's routes take a whole body as `request`.
_HOLDERS = ("options", "parameters", "sampling_params", "request")


def take_caller(fields: dict[str, Any], key: str = "", address: str = "") -> Caller:
    """It takes the salts out of `fields`, so that these secrets reach no route and no recording."""
    objects = [fields, *_objects_at(fields, _HOLDERS)]
    salts = _named(each.pop(name, None) for each in objects for name in _SALT_FIELDS)
    users = [each.get(name) for each in objects for name in _USER_FIELDS]
    users += [metadata.get("user_id") for each in objects for metadata in _objects_at(each, _USER_HOLDERS)]
    return Caller(tenant=_digest(key, *salts), user=_digest(*_named(users)), address=_digest(address))


def _objects_at(fields: Mapping[str, Any], names: Iterable[str]) -> list[dict[str, Any]]:
    values = [fields.get(name) for name in names]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, dict)]


def _named(values: Iterable[object]) -> list[str]:
    """One name counts the same under any field, and under several."""
    return sorted({str(value) for value in values if value not in (None, "")})


def _digest(*names: str) -> str:
    return hashlib.sha256(ascii(names).encode()).hexdigest() if any(names) else ""
