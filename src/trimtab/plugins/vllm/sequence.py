"""One request's draws on the host, kept in step with the tokens that vLLM commits."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trimtab.core.stages import stage_begun_by
from trimtab.knobs import Knobs
from trimtab.knobs.names import ANSWER, REASONING
from trimtab.plugins.vllm.model import HostedModel
from trimtab.sampling.edits import Edit
from trimtab.sampling.sampler import Sampler


@dataclass
class Trail:
    """What mirostat and adaptive-p had learnt after each token. Only logits could tell that again."""

    request: int  # A hash of the knobs and the prompt.
    output: list[int] = field(default_factory=list)
    feedback: list[NDArray[np.float64]] = field(default_factory=list)


class HostSequence:
    """`follow` what vLLM has committed, draw with `sampler`, and `record` the token."""

    def __init__(self, model: HostedModel, knobs: Knobs, choice: int, prompt: list[int]) -> None:
        self._model = model
        self._knobs = knobs
        self._choice = choice
        self._prompt = prompt
        self._first_stage = model.stage_after(prompt)
        self.trail = Trail(hash((knobs.replace(seed=None), *prompt)))
        self.committed = 0  # How many tokens of the output are known to be vLLM's too.
        self._restart()

    @property
    def learns(self) -> bool:
        stages = map(self._knobs.for_stage, self._model.stages) if self._model.stages else [self._knobs]
        return any(not {"mirostat", "adaptive_p"}.isdisjoint(knobs.steps) for knobs in stages)

    @property
    def undecided(self) -> bool:
        """Whether the next token decides if the model reasons."""
        return self._first_stage is None and not self.trail.output

    def follow(self, tokens: list[int]) -> None:
        """`tokens` come after those committed before. They are the ones drawn here, unless vLLM forced others."""
        output = self.trail.output
        for token in tokens:
            if output[self.committed : self.committed + 1] != [token]:
                self._rewind_to(self.committed)
                self.accept(token)
            self.committed += 1
        self._rewind_to(self.committed)

    def resume(self, trails: Iterable[Trail]) -> None:
        """After a preemption, take over what the request had learnt before it."""
        output = self.trail.output
        for trail in trails:
            if trail.request == self.trail.request and trail.output[: len(output)] == output:
                self.trail.feedback = trail.feedback[: len(output)]
                self._restart()
                return

    def draw_first(self, logits: NDArray[np.float32]) -> int:
        """As on Trimtab's own engines: the model reasons if the reasoning's knobs draw the marker."""
        assert self._model.markers is not None
        token = self.sampler.sample(logits)
        if not self._opens_reasoning(token):
            self._begin(ANSWER, [])
            token = self.sampler.draw(logits, edits=[Edit("no_reasoning", self._model.markers[:1])]).token
        return token

    def record(self, token: int) -> None:
        """Follow a token that `sampler` holds already."""
        self.trail.output.append(token)
        if self.stage == REASONING and self._ends_reasoning(token):
            self._begin(ANSWER, self.trail.output)
        self.trail.feedback.append(self.sampler.feedback.copy())

    def accept(self, token: int) -> None:
        if self.undecided and not self._opens_reasoning(token):
            self._begin(ANSWER, [])
        self.sampler.accept(token)
        self.record(token)

    def _opens_reasoning(self, token: int) -> bool:
        """The first token decides, since vLLM knows the marker only as one token."""
        assert self._model.markers and self._model.tokenizer
        pieces = self._model.tokenizer.pieces
        return stage_begun_by(pieces[token], pieces[self._model.markers[0]].strip()) == REASONING

    def _ends_reasoning(self, token: int) -> bool:
        return self._model.markers is not None and token == self._model.markers[1]

    def _begin(self, stage: str, inherited: list[int]) -> None:
        self.stage = stage
        self._stage_start = len(inherited)
        self.sampler: Sampler = self._model.sampler(self._knobs, stage, self._choice, self._prompt, inherited)

    def _rewind_to(self, length: int) -> None:
        excess = len(self.trail.output) - length
        if not excess:
            return
        del self.trail.output[length:]
        del self.trail.feedback[length:]
        if length > self._stage_start:
            self.sampler.rewind(excess)
        else:
            self._restart()

    def _restart(self) -> None:
        """Go through the trail again from the prompt."""
        steps = list(zip(self.trail.output, self.trail.feedback, strict=True))
        self.trail.output.clear()
        self.trail.feedback.clear()
        self._begin(self._first_stage or REASONING, [])
        for token, feedback in steps:
            self.accept(token)
            self.sampler.feedback[:] = self.trail.feedback[-1][:] = feedback
