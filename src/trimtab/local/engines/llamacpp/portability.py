"""Whether a model's logits are the same on every processor. engine/kernels/portability.cpp does the work."""

from __future__ import annotations

import ctypes
import logging
from typing import Any

from trimtab.local.engines.llamacpp.library import cpu_kernels, llama

SELF_TEST_DIGEST = 0x4141D6DE1DC80D49  # The baseline's. It changes only with the arithmetic.
_DESCRIPTION_BYTES = 64
_log = logging.getLogger(__name__)


class OperationWatch:
    """It must outlive the context that it watches."""

    def __init__(self) -> None:
        self._first_unportable = ctypes.create_string_buffer(_DESCRIPTION_BYTES)

    def attach(self, context_params: Any) -> None:
        context_params.cb_eval = ctypes.cast(cpu_kernels().trimtab_note_node, llama.ggml_backend_sched_eval_callback)
        context_params.cb_eval_user_data = ctypes.addressof(self._first_unportable)

    def are_portable(self) -> bool:
        """After a pass, and on the thread that made it: rounding modes belong to a thread."""
        if operation := self._first_unportable.value.decode():
            _log.debug("This model's logits depend on the processor, through %s.", operation)
            return False
        if self_test() != SELF_TEST_DIGEST:
            _log.warning("The kernels' self-test gives other bits here, so a seed's text may differ on other machines.")
            return False
        return True


def self_test() -> int:
    run = cpu_kernels().trimtab_self_test
    run.restype = ctypes.c_uint64
    return int(run())
