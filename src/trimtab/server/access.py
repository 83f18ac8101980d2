"""Who may use the server."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from urllib.parse import urlsplit

from trimtab.errors import RequestError, bad_field, brief

_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")  # No stranger can register a name in these.


@dataclass(frozen=True)
class Access:
    """`origins` are the web pages that may call the server, and `hosts` its public names. "*" allows any."""

    api_keys: Sequence[str] = field(default=(), repr=False)
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.api_keys, str):  # Each of its characters would be a key.
            raise TypeError("api_keys must be a list")
        for key in self.api_keys:
            if not (key and key.isascii() and key.isprintable() and key == key.strip()):
                raise RequestError("an API key must be printable ASCII, not empty, with no space at either end")
        for origin in self.origins:
            scheme, _, place = origin.partition("://")
            if origin != "*" and not (scheme and place and "/" not in place):
                raise bad_field("--cors", origin, 'must be like "https://example.com", with no path, or be "*"')

    def check_source(self, headers: Mapping[str, str]) -> None:
        """Refuse another site's page, whether it says where it is from or has pointed its own name here."""
        host = headers.get("host", "localhost").lower()
        origin = headers.get("origin")
        if not self.api_keys and not self._answers_to(host):
            message = f"this server does not answer to {brief(host)}; allow the name with --allow-host, or set a key"
            raise RequestError(message, code="host_not_allowed", status=403)
        if origin is not None and not self._allows_origin(origin, host):
            message = f"a page on {brief(origin)} may not call this server; allow it with --cors"
            raise RequestError(message, code="origin_not_allowed", status=403)

    def check_key(self, headers: Mapping[str, str]) -> str:
        """Returns the caller's key, or nothing if the server needs none."""
        if not self.api_keys:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Claude Code may send both, and only one is for this server.
        given = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for key in given:
            if any(hmac.compare_digest(_digest(key), _digest(own)) for own in self.api_keys):
                return key
        message = "the API key is wrong" if any(given) else "this server needs an API key, as a Bearer token"
        raise RequestError(message, code="invalid_api_key", status=401)

    @cached_property
    def _names(self) -> set[str]:
        return {name.lower() for name in (*self.hosts, socket.gethostname())}

    def _allows_origin(self, origin: str, host: str) -> bool:
        _, _, origin_host = origin.lower().partition("://")
        return origin_host == host or origin in self.origins or "*" in self.origins

    def _answers_to(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        private = "." not in name or name.endswith(_PRIVATE_SUFFIXES)
        listed = name in self._names or host in self._names or "*" in self._names
        return private or listed or _is_address(name)


@lru_cache(maxsize=16)
def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: str) -> bytes:
    """Comparing these hides a key's length too."""
    return hashlib.sha256(key.encode()).digest()
