"""Every exception that Trimtab raises on purpose."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


class TrimtabError(Exception):
    """The root of the tree. The message is written for the user, and safe to send in a reply."""

    status = 500  # How a server answers.
    param: str | None = None
    code: str | None = None
    retry_after: int | None = None  # Seconds.


class TrimtabWarning(UserWarning):
    """A request is served, but not quite as it was written."""


class RequestError(TrimtabError, ValueError):
    """The caller's mistake: a 400, or exit status 2."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


@dataclass(frozen=True)
class Fault:
    """One bad key: how the caller spelt it, what it held, and the rule that it breaks."""

    key: str
    value: object
    rule: str

    def __str__(self) -> str:
        return f"{self.key[:100]}={brief(self.value)}: {self.rule}"


class KnobError(RequestError):
    """One or more knobs are wrong; `faults` lists them all."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = tuple(faults)
        super().__init__("; ".join(map(str, self.faults)), param=self.faults[0].key, code="invalid_value")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.faults,)


def bad_field(where: str, value: object, rule: str) -> RequestError:
    """A fault in a field that is not a knob, worded as a knob's is."""
    return RequestError(str(Fault(where, value, rule)), param=where)


class ContextLengthError(RequestError):
    """The prompt leaves no room in the context. `prompt_tokens` is None for one that was not counted."""

    def __init__(self, message: str, *, prompt_tokens: int | None = None, context: int = 0) -> None:
        super().__init__(message, param="prompt", code="context_length_exceeded")
        self.prompt_tokens = prompt_tokens
        self.context = context


class OverloadedError(TrimtabError):
    """There is no room for the request now; the same request may succeed later."""

    status = 429
    code = "overloaded"
    retry_after = 1


class UnavailableError(TrimtabError):
    """The server is shutting down, or its model is closed."""

    status = 503
    code = "unavailable"
    retry_after = 1


class GenerationError(TrimtabError, RuntimeError):
    """A request that was accepted failed on its way."""


class UpstreamError(GenerationError):
    """The server behind a gateway failed, or refused the request."""

    def __init__(
        self, message: str, code: str = "upstream_error", status: int = 502, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.retry_after = retry_after


class WeightsChangedError(GenerationError):
    """A loaded model's file was written to, so the model can no longer run."""

    code = "weights_changed"


class SamplingError(GenerationError):
    """No token can be drawn, as when the knobs and the constraint between them mask every one."""

    status = 400
    code = "nothing_to_draw"


class BadLogitsError(SamplingError):
    """The logits are not numbers, which is no fault of the request."""

    status = 500
    code = "bad_logits"


class BatchSamplingError(SamplingError):
    """Some rows of a batch failed. The others were drawn and recorded, and are in `tokens`."""

    def __init__(self, tokens: list[int | None], errors: dict[int, SamplingError]) -> None:
        super().__init__("; ".join(f"row {row}: {error}" for row, error in errors.items()))
        self.tokens = tokens
        self.errors = errors


class ModelError(TrimtabError):
    """A model cannot be found, fetched or loaded."""


class UnsupportedModelError(ModelError):
    """This engine cannot run the model, though another might."""


class EmbeddingModelError(ModelError):
    """The model was loaded to generate text, and only embeds or ranks."""

    def __init__(self, model: object) -> None:
        advice = "so use load_embedder, load_reranker or trimtab serve"
        super().__init__(f"{model} is not a causal language model: it embeds or ranks, {advice}")


class NoRoomError(ModelError):
    """There is not the memory for a model. `fits_alone` says whether there would be, if the others were closed."""

    status = 503
    code = "out_of_memory"

    def __init__(self, message: str, *, fits_alone: bool = False) -> None:
        super().__init__(message)
        self.fits_alone = fits_alone


class MissingEngineError(ModelError):
    """An engine is not installed."""


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 3


def brief(value: object) -> str:
    """`repr`, cut short so that a huge value cannot make a huge message."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "<a very long number>"
