"""A request made concrete for one model: its tokens, its limits, and what is compiled for it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from trimtab.constraints.grammar import Grammar
from trimtab.core.request import Request
from trimtab.knobs import Knobs
from trimtab.local.cache_identity import CacheIdentity
from trimtab.local.engines.vision import PLACEHOLDER, PlacedTile
from trimtab.local.phrases import Phrases
from trimtab.local.snapshots import SnapshotStore
from trimtab.local.tool_grammar import OptionalCalls
from trimtab.sampling.tables import TokenTables
from trimtab.text.formats.description import ChatFormat
from trimtab.text.replies.parser import ReplyParser
from trimtab.text.tokenizer import Tokenizer
from trimtab.text.tools import Toolset


@dataclass(frozen=True)
class ReasoningPlan:
    knobs: Knobs
    tables: TokenTables
    open: bytes
    close: bytes
    before_close: str
    opened: bool  # By the prompt. Else the model decides whether to reason.
    budget: int | None
    must_answer: bool  # Under a constraint, no end token may come before the answer.
    phrases: Phrases | None


@dataclass
class Plan:
    """`effective` are the knobs with every default filled in, and `knobs` are those of the answer's stage."""

    request: Request
    tokenizer: Tokenizer
    effective: Knobs
    knobs: Knobs
    tables: TokenTables
    seed: int
    end_tokens: tuple[int, ...]
    warnings: list[str]
    prompt: list[int] = field(default_factory=list)
    tiles: list[PlacedTile] = field(default_factory=list)  # Of the prompt's pictures.
    limit: int = 0  # The most tokens that each choice may generate,
    room: int = 0  # and the most that the context holds, healed ones included.
    infill_prefix: range | None = None  # The place in the prompt of the text before the cursor.
    taken_back: list[int] = field(default_factory=list)  # The last tokens of the prompt or the prefix, for healing.
    truncated: bool = False
    prediction: list[int] = field(default_factory=list)
    grammar: Grammar | None = None  # Of all that follows the reasoning,
    answer_grammar: Grammar | None = None  # and of the answer's text alone, without a header or calls.
    tools: Toolset | None = None
    optional_calls: OptionalCalls | None = None
    reply_format: ChatFormat | None = None  # None where all the text is the answer.
    markup: frozenset[int] = frozenset()  # Control tokens that the parser must see.
    reasoning: ReasoningPlan | None = None
    phrases: Phrases | None = None
    snapshots: SnapshotStore | None = None  # Where traced positions are kept.
    preamble: int = 0  # How many of the prompt's first tokens hold only its leading system messages and tools.
    # It names its seed, on an engine whose logits depend on the batch. So it gets passes of its own, and no drafts.
    isolated: bool = False

    @cached_property
    def cache_identity(self) -> CacheIdentity:
        return CacheIdentity.of(self.request, self.preamble, self.tiles)

    @property
    def prompt_text(self) -> list[int]:
        """Without the pictures' placeholders, which are no tokens to penalise or to draft."""
        return [token for token in self.prompt if token != PLACEHOLDER] if self.tiles else self.prompt

    def tile_at(self, index: int) -> PlacedTile | None:
        return next((placed for placed in self.tiles if placed.start <= index < placed.end), None)

    @property
    def constrained(self) -> bool:
        return self.grammar is not None and self.grammar.lapses_after is None

    @property
    def scores_prompt(self) -> bool:
        return self.request.echo and self.knobs.logprobs is not None

    @property
    def unhealed_prompt(self) -> list[int]:
        """With the tokens that healing took back in their place."""
        place = self.infill_prefix.stop - len(self.taken_back) if self.infill_prefix else len(self.prompt)
        return self.prompt[:place] + self.taken_back + self.prompt[place:]

    def new_parser(self) -> ReplyParser | None:
        if self.reply_format is None:
            return None
        in_reasoning = self.reasoning is not None and self.reasoning.opened
        return ReplyParser(self.reply_format, self.tools, in_reasoning=in_reasoning, constrained=self.constrained)
