"""Where the upstream is, and the credentials that must reach it and nobody else."""

from __future__ import annotations

import json
import re
from base64 import b64encode
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from trimtab.errors import RequestError

KEY_VARIABLE = "TRIMTAB_UPSTREAM_KEY"
_SHORTEST_IN_QUERY = 8  # A shorter value there is a setting, such as a version.


class Address:
    """No message here quotes the URL or the key, since either may be a secret."""

    def __init__(self, url: str, key: str, key_header: str | None = None) -> None:
        try:
            parts = urlsplit(url.strip())
            _ = parts.port, (parts.hostname or "").encode("idna")  # Each raises if it is malformed.
        except ValueError:
            parts = urlsplit("")
        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or parts.fragment
            or "@" in parts.path + parts.query
        ):
            rule = "must be like http://host:port or https://host/path, with any password percent-encoded"
            raise RequestError(f"the upstream's URL {rule}", param="upstream")
        login, _, host = parts.netloc.rpartition("@")
        key = key.strip()
        if not re.fullmatch("[!-~]*", key):
            raise RequestError(f"{KEY_VARIABLE} must be printable ASCII, without spaces")
        if key and login:
            raise RequestError(f"give {KEY_VARIABLE} or a login in the upstream's URL, not both", param="upstream")

        user = unquote(parts.username or "")
        password = unquote(parts.password or "")
        basic = b64encode(f"{user}:{password}".encode()).decode() if login else ""
        self.headers = {}
        if key and key_header:
            self.headers[key_header] = key
        elif key or login:
            self.headers["Authorization"] = f"Bearer {key}" if key else f"Basic {basic}"
        self.origin = f"{parts.scheme}://{host}"
        path = parts.path.rstrip("/")
        self._root = path.removesuffix("/v1")
        self._v1 = path if re.search(r"/v\d", path) else f"{path}/v1"  # As OpenAI's clients take a base URL.
        self._query = f"?{parts.query}" if parts.query else ""

        in_query = (value for _, value in parse_qsl(parts.query) if len(value) >= _SHORTEST_IN_QUERY)
        secrets = filter(None, [key, basic, password or user, parts.password, *in_query])
        forms = {form for secret in secrets for form in _spellings(secret)}
        self._secrets = sorted(forms, key=len, reverse=True)

    def url(self, path: str) -> str:
        path = self._v1 + path.removeprefix("/v1") if path.startswith("/v1/") else self._root + path
        return self.origin + path + self._query

    def redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text


def _spellings(secret: str) -> tuple[str, ...]:
    """As a server might quote it."""
    escaped = json.dumps(secret)[1:-1]
    return secret, escaped, escaped.replace("/", r"\/"), quote(secret), quote_plus(secret)
