"""A request as a curl command and as Python. Neither holds an API key: each reads it from the environment."""

from __future__ import annotations

import json
import pprint
import shlex
from collections.abc import Mapping
from typing import NamedTuple

_URL_VARIABLE = "ENGINE_URL"
_LONGEST_ARGUMENT = 100_000  # Bytes. Linux refuses one of 128 KiB, which a picture soon fills.


class Destination(NamedTuple):
    """Where the code sends its request. Without a `url`, it reads one from the environment."""

    url: str | None
    key_variable: str | None


ANOTHER_ENGINE = Destination(None, "ENGINE_API_KEY")  # It must not be sent this server's key.


def snippets(route: str | None, body: Mapping[str, object], destination: Destination) -> dict[str, str]:
    """By language. transformers, which has no route, gets only Python."""
    if route is None:
        call = "output = model.generate(**inputs, tokenizer=tokenizer, **settings)"
        return {"Python": f"settings = {_literal(body)}\n{call}\n"}
    return {"curl": _curl(route, body, destination), "Python": _python(route, body, destination)}


def _curl(route: str, body: Mapping[str, object], destination: Destination) -> str:
    url = shlex.quote(destination.url + route) if destination.url else f'"${_URL_VARIABLE}{route}"'
    lines = [f"curl {url}", "-H 'Content-Type: application/json'"]
    if destination.key_variable:
        lines.append(f'-H "Authorization: Bearer ${destination.key_variable}"')
    text = json.dumps(body, indent=2, ensure_ascii=False)
    fits = len(text.encode(errors="replace")) < _LONGEST_ARGUMENT
    lines.append(f"-d {shlex.quote(text)}" if fits else f"--data-binary @- <<'END'\n{text}\nEND")
    return " \\\n  ".join(lines) + "\n"


def _python(route: str, body: Mapping[str, object], destination: Destination) -> str:
    """It needs only the standard library."""
    url = repr(destination.url + route) if destination.url else f'os.environ["{_URL_VARIABLE}"] + {route!r}'
    key = destination.key_variable
    lines = [
        "import json",
        *(["import os"] if key else []),
        "from urllib.error import HTTPError",
        "from urllib.request import Request, urlopen",
        "",
        f"url = {url}",
        'headers = {"Content-Type": "application/json"}',
        *([f'headers["Authorization"] = "Bearer " + os.getenv("{key}", "none")'] if key else []),
        f"body = {_literal(body)}",
        "try:",
        "    print(json.load(urlopen(Request(url, json.dumps(body).encode(), headers))))",
        "except HTTPError as error:",
        "    raise SystemExit(error.read().decode())",
    ]
    return "\n".join(lines) + "\n"


def _literal(body: Mapping[str, object]) -> str:
    """A field on each line."""
    lines = []
    for key, value in body.items():
        head = f"    {key!r}: "
        text = pprint.pformat(value, width=100 - len(head), sort_dicts=False, compact=True)
        lines.append(head + text.replace("\n", "\n" + " " * len(head)) + ",")
    return "\n".join(["{", *lines, "}"])
