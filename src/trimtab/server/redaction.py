"""A body as a recording or the log may hold it: without its secrets, and with all that decides its reply."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from trimtab.apis import foreign
from trimtab.apis.body import Json
from trimtab.apis.route import Route
from trimtab.knobs.names import parse_key

_NAMES_A_SECRET = re.compile(r"(key|token|secrets?|password|auth|authorization|credentials?|cookie|salt)$", re.I)
_MAY_HOLD_SECRETS = re.compile(r"(headers|metadata|extra_body|mcp_servers|server_url|container)$", re.I)


def without_secrets(body: Json, route: Route) -> Json:
    """Some clients put keys in a body. Inside a prompt or a knob, as in a tool's parameters, no name is a secret's."""
    dialect = route.dialect
    rows = (*dialect.fields, *dialect.main_fields) if dialect else ()
    read = {*route.properties, *foreign.FIELDS, *(row.partition(".")[0] for row in rows)}

    def cleaned(name: str, value: Any) -> Any:
        if dialect and name == dialect.knobs_in:
            return _filtered(value, cleaned)
        if name == "tools":
            return _tools(value)
        if name == "input" and isinstance(value, list):  # In the Responses API, an item may add tools.
            return [_with_clean_tools(item) for item in value]
        return value if name in read or parse_key(name) else _unread(name, value)

    fields: Json = _filtered(body, cleaned)
    return fields


def _filtered(value: Any, cleaned: Callable[[str, Any], Any]) -> Any:
    """An object, or each in a list, with its secrets left out and its other fields `cleaned`."""
    if isinstance(value, list):
        return [_filtered(item, cleaned) for item in value]
    if isinstance(value, dict):
        return {name: cleaned(name, inner) for name, inner in value.items() if not _is_secret(name, inner)}
    return value


def _is_secret(name: str, value: object) -> bool:
    is_switch = isinstance(value, bool)  # Such as `add_bos_token`.
    return not is_switch and bool(_NAMES_A_SECRET.search(name) or _MAY_HOLD_SECRETS.search(name))


def _unread(name: str, value: Any) -> Any:
    return _filtered(value, _unread)


def _tools(tools: Any) -> Any:
    """A hosted tool has its credentials beside its type. What lies deeper in a tool may be shown to the model."""
    return _filtered(tools, lambda name, value: value)


def _with_clean_tools(item: Any) -> Any:
    return item | {"tools": _tools(item["tools"])} if isinstance(item, dict) and "tools" in item else item
