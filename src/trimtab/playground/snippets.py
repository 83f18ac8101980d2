"""A request as a curl command and as Python. Neither holds the API key: each reads it from the environment."""

from __future__ import annotations

import json
import pprint
import shlex

from trimtab.apis.translate import Translation

_KEY = "TRIMTAB_API_KEY"


def snippets(translation: Translation, url: str, *, keyed: bool) -> dict[str, str]:
    """By language. transformers, which has no route, gets only Python."""
    literal = _literal(translation.body)
    if translation.route is None:
        return {"Python": f"settings = {literal}\noutput = model.generate(**inputs, tokenizer=tokenizer, **settings)\n"}
    url = url.rstrip("/") + translation.route
    curl = [
        f"curl {shlex.quote(url)}",
        "-H 'Content-Type: application/json'",
        *([f'-H "Authorization: Bearer ${_KEY}"'] if keyed else []),
        f"-d {shlex.quote(json.dumps(translation.body, indent=2, ensure_ascii=False))}",
    ]
    python = [
        *(["import os", ""] if keyed else []),
        "import httpx",
        "",
        f"body = {literal}",
        *([f'headers = {{"Authorization": "Bearer " + os.environ["{_KEY}"]}}'] if keyed else []),
        f"reply = httpx.post({url!r}, json=body, {'headers=headers, ' if keyed else ''}timeout=None)",
        "print(reply.json())",
    ]
    return {"curl": " \\\n  ".join(curl) + "\n", "Python": "\n".join(python) + "\n"}


def _literal(body: dict[str, object]) -> str:
    """A field on each line."""
    lines = []
    for key, value in body.items():
        head = f"    {key!r}: "
        text = pprint.pformat(value, width=100 - len(head), sort_dicts=False, compact=True)
        lines.append(head + text.replace("\n", "\n" + " " * len(head)) + ",")
    return "\n".join(["{", *lines, "}"])
