"""The counts of one upstream stream, and which of them it has not given."""

from __future__ import annotations

from trimtab.apis.upstream import UpstreamEvent
from trimtab.core.events import Count
from trimtab.core.output import OutputPipeline

WARNINGS: dict[Count, str] = {
    "output": "the upstream did not count the output's tokens, so usage counts its chunks",
    "prompt": "the upstream did not count the prompt's tokens, so usage leaves them out",
}


class Counts:
    """It keeps the pipeline's counts of the output, too."""

    def __init__(self, output: OutputPipeline) -> None:
        self.prompt: int = 0
        self.cached: int | None = None
        self._output = output
        self._in_chunks: set[Count] = set()

    @property
    def missing(self) -> set[Count]:
        lacks: dict[Count, bool] = {"prompt": not self.prompt, "cached": self.cached is None}
        return self._in_chunks | {count for count in lacks if lacks[count]}

    def read_prompt(self, piece: UpstreamEvent) -> None:
        self.prompt = piece.prompt_tokens or self.prompt
        if piece.cached_tokens is not None:
            self.cached = piece.cached_tokens

    def read_output(self, piece: UpstreamEvent) -> None:
        """A piece that neither lists its tokens nor gives a total counts as one, until a total comes."""
        output = self._output
        if piece.tokens or piece.text or piece.reasoning or piece.calls:
            tokens = max(piece.output_tokens - output.token_count, 0) if piece.output_tokens else len(piece.tokens)
            is_chunk = not (piece.output_tokens or piece.tokens)
            output.count(1 if is_chunk else tokens, reasoning=bool(piece.reasoning))
            if is_chunk:
                self._in_chunks.add("output")
            if is_chunk and (piece.reasoning or output.in_reasoning):
                self._in_chunks.add("reasoning")
        if piece.output_tokens:
            output.token_count = piece.output_tokens
            self._in_chunks.discard("output")
        if piece.reasoning_tokens:
            output.reasoning_token_count = piece.reasoning_tokens
            self._in_chunks.discard("reasoning")
