"""Who has used an upstream that has one cache for all."""

from __future__ import annotations

import logging

from trimtab.core.callers import Caller

_log = logging.getLogger(__name__)


class SharedCache:
    """Nothing here depends on what a prompt says, or that would itself give prompts away.

    Nothing is forgotten either, since the upstream may keep a prompt for any time.
    """

    def __init__(self) -> None:
        self.has_several_callers = False
        self._has_several_tenants = False
        self._last: Caller | None = None

    def admit(self, caller: Caller) -> bool:
        """Returns whether this request may read the cache."""
        last = self._last or caller
        self._last = caller
        is_another = (caller.tenant, caller.user) != (last.tenant, last.user)
        if is_another and not self.has_several_callers:
            _log.warning("Several callers use an upstream that cannot keep their caches apart: see docs/gateway.md")
        self.has_several_callers |= is_another
        self._has_several_tenants |= caller.tenant != last.tenant
        return not (is_another or self._has_several_tenants)
