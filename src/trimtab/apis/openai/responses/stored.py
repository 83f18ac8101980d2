"""Keeping responses and their items, for later requests to refer to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trimtab.apis.body import Json
from trimtab.apis.openai.responses.replies import ResponseObject
from trimtab.errors import RequestError, brief

if TYPE_CHECKING:
    from trimtab.apis.store import Store


def keep(store: Store, response: ResponseObject, conversation: Sequence[Json]) -> bool:
    """Each response holds its whole conversation, so that it outlives those before it."""
    kept = store.put(response["id"], {"response": response, "conversation": [*conversation, *response["output"]]})
    for item in response["output"] if kept else ():
        store.put(item["id"], {"item": item})
    return kept


def recall(store: Store | None, identity: str, part: str, where: str, status: int = 400) -> Any:
    """One `part` of what `keep` stored. `where` is the field that named it."""
    stored = store.get(identity) if store else None
    if stored is not None and part in stored:
        return stored[part]
    if store is None:
        why = "this server stores nothing (--no-store)"
    else:
        why = "responses are kept in memory, until a restart or until newer ones need the room (--limit-stored-bytes)"
    advice = "Send the whole conversation as input, with store set to false"
    code = "previous_response_not_found" if where == "previous_response_id" else "not_found"
    raise RequestError(
        f"{where}: {brief(identity)} was not found; {why}. {advice}", param=where, code=code, status=status
    )


def resolved(items: Sequence[Any], store: Store | None) -> list[Json]:
    """With each reference replaced by its item."""
    return [
        recall(store, item["id"], "item", f"input[{index}].id") if item.get("type") == "item_reference" else item
        for index, item in enumerate(items)
    ]
