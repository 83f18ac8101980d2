"""Compiling a grammar in a process of its own first, where it can do no harm.

llguidance limits much of its work but not all: a long chain of references overflows its stack, and some short
inputs take minutes. This file is also that process's script, so its top imports nothing from Trimtab.
"""

import marshal
import os
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if __name__ == "__main__" and not TYPE_CHECKING:
    import _lib as llguidance  # The compiled part alone loads several times sooner than its package.
else:
    import llguidance

MEMORY = 2**28
_STACK = 2**20  # Less than any thread has, so that what fits here fits there.
_AT_ONCE = threading.BoundedSemaphore(4)
# The work for one token's mask. The defaults are too tight for some real schemas.
LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, step_lexer_fuel=1_000_000, verbose_errors=False)
LONGEST_FORCED = 2**15  # Bytes. llguidance tokenizes all of a forced text again for each token.
TOO_LONG = f"it leaves no choice for more than {LONGEST_FORCED} bytes in a row"


def fault_of(matcher: llguidance.LLMatcher) -> str:
    """What is wrong with a new matcher, if anything. Some grammars compile, and then fail at the first token."""
    if warnings := matcher.get_grammar_warnings():
        return warnings[0]
    ahead = matcher.deep_copy()
    if len(ahead.compute_ff_bytes()) > LONGEST_FORCED:
        return TOO_LONG
    ahead.compute_ff_tokens()
    ahead.compute_bitmask()
    return ahead.get_error()


def is_affordable(source: str, seconds: int, controls: list[bytes], vocab_size: int) -> bool:
    """Whether compiling ends, in a grammar or an error, within so much processor time and `MEMORY`.

    The process knows the control tokens and the ids that a grammar may name, so it fails no sooner than we would.
    """
    import subprocess  # The script has no use for these, and starts sooner without.

    from trimtab.errors import GenerationError

    command = [sys.executable, "-P", "-S", __file__, str(seconds)]
    with _AT_ONCE:
        try:
            ended = subprocess.run(
                command,
                input=marshal.dumps((source, controls, vocab_size if "<[" in source else 0)),
                capture_output=True,
                env={**os.environ, "PYTHONPATH": llguidance.__path__[0]},
                timeout=min(20 * seconds, 86_400),  # For systems that cannot limit processor time.
            )
        except subprocess.TimeoutExpired:
            return False
        except OSError as error:
            raise GenerationError(f"no process could be started to try a grammar: {error}") from None
    if not ended.stdout.startswith(b"started"):
        raise GenerationError(f"no process could be started to try a grammar: {ended.stderr[-500:]!r}")
    return ended.stdout.endswith(b"ended")


def _confine(seconds: int) -> None:
    with suppress(ImportError):
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds, resource.RLIMIT_DATA: MEMORY}
        for kind, most in limits.items():
            with suppress(ValueError, OverflowError):  # It is lower already, or this system has no such limit.
                resource.setrlimit(kind, (most, most))


class _Bytes:
    """A vocabulary of single bytes and control tokens, in the shape of llguidance's TokenizerWrapper."""

    is_tokenizer_wrapper = True
    bos_token_id = None
    eos_token_id = 256

    def __init__(self, controls: list[bytes], size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + controls
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: str) -> list[int]:
        return list(text.encode())


def _compile() -> None:
    source, controls, size = marshal.loads(sys.stdin.buffer.read())
    wrapper: Any = _Bytes(controls, size)
    vocabulary = llguidance.LLTokenizer(wrapper, slices=[])
    with suppress(ValueError):  # The caller meets the same error, and words it.
        fault_of(llguidance.LLMatcher(vocabulary, source, log_level=0, limits=LIMITS))
    print("ended", end="", flush=True)


if __name__ == "__main__":
    print("started", flush=True)
    _confine(int(sys.argv[1]))
    threading.stack_size(_STACK)
    threading.Thread(target=_compile).start()
