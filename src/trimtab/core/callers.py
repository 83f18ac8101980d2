"""Who has sent a request, which decides what it may share with others."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    """Each part is a digest, or empty where the request names none.

    Tenants share nothing. The end users of one share the leading system messages and tools, and nothing after.
    """

    tenant: str = ""  # Of the API key and the `cache_salt`.
    user: str = ""
    address: str = ""  # The client's. Only drafts go by it, since one client may have many.
