"""What the plug-in knows of the model that vLLM serves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trimtab.knobs import Knobs
from trimtab.knobs.names import ANSWER, REASONING
from trimtab.sampling.sampler import Sampler
from trimtab.text.formats.description import ReasoningFormat
from trimtab.text.tokenizer import Tokenizer

_PROMPT_ENDING = 16  # Tokens: enough for a marker and the white space after it.


@dataclass(frozen=True)
class HostedModel:
    vocab_size: int
    end_token: int
    tokenizer: Tokenizer | None = None
    markers: tuple[int, int] | None = None  # The tokens that open and close its reasoning.
    spare_token: int | None = None  # It is never drawn, and so can tell the front end that a request has failed.

    @property
    def failure_token(self) -> int:
        return self.end_token if self.spare_token is None else self.spare_token

    @property
    def stages(self) -> tuple[str, ...]:
        return (REASONING, ANSWER) if self.markers else ()

    def sampler(
        self, knobs: Knobs, stage: str, choice: int, prompt: Iterable[int] = (), output: Iterable[int] = ()
    ) -> Sampler:
        staged = knobs.for_stage(stage) if self.markers else knobs
        return Sampler(staged, self.vocab_size, prompt, tokenizer=self.tokenizer, choice=choice, output=output)

    def stage_after(self, prompt: Sequence[int]) -> str | None:
        """None if the first token decides."""
        if not (self.markers and self.tokenizer):
            return ANSWER
        opening, closing = (self.tokenizer.decode([marker]) for marker in self.markers)
        ending = self.tokenizer.decode(prompt[-_PROMPT_ENDING:])
        return ReasoningFormat(open=opening, close=closing).stage_after(ending)
