"""Everything that can refuse a request, done on the caller's thread before the request takes a slot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial

from trimtab.backends.local.moments import Moments
from trimtab.backends.local.phrases import Phrases
from trimtab.backends.local.tool_grammar import compile_calls
from trimtab.constraints.grammar import COMPILE_SECONDS, Grammar, compile_grammar, parts_of
from trimtab.core.request import Chat, Request, refuse_warnings
from trimtab.core.stages import ANSWER_ONLY, reasoning_budget, stage_faults, total_limit
from trimtab.errors import KnobError, RequestError, bad_field, brief
from trimtab.knobs import Knobs
from trimtab.text.chat import ChatTemplate
from trimtab.text.healing import Healer
from trimtab.text.infill.builder import InfillBuilder
from trimtab.text.infill.prompt import Infill
from trimtab.text.piece_index import PieceIndex
from trimtab.text.reasoning import ANSWER, REASONING, Markers
from trimtab.text.tokenizer import Tokenizer
from trimtab.text.tools import AUTO, PLAIN, REQUIRED, Toolset, as_plain_text, format_of, with_calls_as_text

_LONGEST_MARKER = 24  # Tokens. A marker is evaluated in one piece.
_UNKNOWN_CALLS = (
    "this model writes tool calls in a form that Trimtab does not read, so they come back as text; "
    'set tool_choice to "required", or name a tool'
)


@dataclass(frozen=True)
class Reasoning:
    knobs: Knobs
    close: str
    opening: list[int]  # Tokens with which the model may open its reasoning; none if the prompt has opened it.
    closing: list[int]
    budget: int | None
    must_answer: bool  # Under a constraint, no end token may come before the answer.
    phrases: Phrases | None


@dataclass
class Plan:
    """A request made concrete. `knobs` are the answer's."""

    request: Request
    tokenizer: Tokenizer
    effective: Knobs
    knobs: Knobs
    seed: int
    end_tokens: tuple[int, ...]
    warnings: list[str]
    prompt: list[int] = field(default_factory=list)
    limit: int = 0  # The most tokens that each choice may generate,
    room: int = 0  # and the most that the context holds, healed ones included.
    taken_back: list[int] = field(default_factory=list)  # The prompt's last tokens, removed for healing.
    truncated: bool = False
    grammar: Grammar | None = None
    tools: Toolset | None = None
    reasoning: Reasoning | None = None
    phrases: Phrases | None = None
    moments: Moments | None = None  # Where traced positions are kept.

    @property
    def constrained(self) -> bool:
        return self.grammar is not None and self.grammar.lapses_after is None

    @property
    def scores_prompt(self) -> bool:
        return self.request.echo and self.knobs.logprobs is not None


@dataclass
class Planner:
    """One model's text side. `defaults` are the server's knobs over the model's own."""

    tokenizer: Tokenizer
    context: int
    defaults: Knobs = field(default_factory=Knobs)
    chat_template: ChatTemplate | None = None
    infill: InfillBuilder | None = None
    markers: Markers | None = None
    strict: bool = False
    grammar_seconds: int = COMPILE_SECONDS
    moments: Moments | None = None  # A server sets this, for its playground.

    def __post_init__(self) -> None:
        self._healer = Healer(self.tokenizer)
        index = cache(partial(PieceIndex, self.tokenizer))
        # The prompts of one call, and the turns of one chat, bring the same long list again.
        self._phrases = lru_cache(maxsize=4)(lambda phrases: Phrases(phrases, index()) if phrases else None)
        self.check(self.defaults)
        for marker in self.markers[:2] if self.markers else ():
            if not isinstance(marker, str) or not marker.strip() or len(self._marker(marker)) > _LONGEST_MARKER:
                raise bad_field("reasoning_markers", marker, f"must be text of 1 to {_LONGEST_MARKER} tokens")

    @property
    def stages(self) -> tuple[str, ...]:
        return (REASONING, ANSWER) if self.markers else ()

    def check(self, knobs: Knobs) -> None:
        """Raise KnobError for knobs that this model cannot take."""
        faults = stage_faults(knobs, self.stages)
        try:
            knobs.check_ids(len(self.tokenizer))
        except KnobError as error:
            faults += error.faults
        if knobs.reasoning_budget_tokens and not self.markers:
            faults.append(knobs.fault("reasoning_budget_tokens", "needs a model that reasons"))
        if faults:
            raise KnobError(faults)

    def plan(self, request: Request) -> Plan:
        self.check(request.knobs)
        knobs = request.effective(self.defaults)
        assert knobs.seed is not None
        answer = knobs.for_stage(ANSWER) if self.markers else knobs
        warnings = list(request.all_warnings)
        plan = Plan(request, self.tokenizer, knobs, answer, knobs.seed, self.tokenizer.end_tokens, warnings)

        if isinstance(request.prompt, Chat):
            self._plan_chat(plan, request.prompt)
        elif isinstance(request.prompt, Infill):
            self._plan_infill(plan, request.prompt)
        else:
            plan.prompt = self._raw_prompt(request.prompt)
        if not plan.prompt:
            raise RequestError("the prompt comes to no tokens", param="prompt")
        tunes_reasoning = request.knobs.stage_keys(REASONING) or request.knobs.reasoning_budget_tokens
        if tunes_reasoning and not isinstance(request.prompt, Chat):
            warnings.append("only a chat has a reasoning stage, so the reasoning knobs do nothing here")
        self._check_length(len(plan.prompt) + (not request.evaluate_only), f"is {len(plan.prompt)} tokens")
        plan.limit = min(total_limit(knobs) or self.context, self.context - len(plan.prompt))
        plan.phrases, plan.moments = self._phrases(answer.banned_phrases), self.moments
        self._plan_grammar(plan)
        plan.room = self.context - len(plan.prompt)
        if self.strict:
            refuse_warnings(warnings)
        return plan

    def _check_length(self, needed: int, size: str) -> None:
        if needed > self.context:
            message = f"the prompt {size}, which leaves no room in a context of {self.context} tokens"
            raise RequestError(message, param="prompt", code="context_length_exceeded")

    def _check_characters(self, count: int) -> None:
        """Refuse what cannot fit however it is tokenized, without tokenizing it."""
        self._check_length(count // self.tokenizer.longest_piece, f"is {count} characters")

    def _raw_prompt(self, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            tokens = self.tokenizer.start(self.tokenizer.encode(prompt, parse_special=True))
            # Without a BOS, a model starts a new document after the end of the last.
            return tokens or list(self.tokenizer.end_tokens[:1])
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, Sequence) or isinstance(ids, bytes) or not ids:
            raise bad_field("prompt", prompt, "must be a string, or a list of one or more token ids")
        self.tokenizer.check_ids(ids, "prompt")
        return list(ids)

    def _plan_chat(self, plan: Plan, chat: Chat) -> None:
        template, toolset = self.chat_template, chat.tools
        if template is None:
            message = "this model has no chat template; send a completion, or give one with --chat-template"
            raise RequestError(message, param="messages")
        self._check_characters(sum(len(message["content"]) for message in chat.messages))
        if template.uses("tools"):
            messages, tools = chat.messages, toolset.tools if toolset else ()
            if "tool_calls" not in template.source:
                messages = list(map(with_calls_as_text, messages))
            if toolset and toolset.choice == AUTO and not plan.knobs.constraint and template.writes_unknown_calls:
                plan.warnings.append(_UNKNOWN_CALLS)
        else:
            messages, tools = as_plain_text(chat.messages, toolset), ()
        rendered = template.render(messages, tools, chat.variables, continue_final=chat.continue_final)
        text = rendered.text
        self._check_characters(len(text))
        plan.prompt, plan.tools = rendered.tokens(self.tokenizer), toolset
        unused = [name for name in chat.variables if not template.uses(name) or name in ("messages", "tools")]
        if unused:
            plan.warnings.append(f"the chat template takes no variable {brief(unused)[1:-1]}")
        if self.markers:
            state = self.markers.state_of(text)
            if state == REASONING or (state is None and not chat.continue_final):
                self._plan_reasoning(plan, self.markers, opened=state == REASONING)

    def _plan_reasoning(self, plan: Plan, markers: Markers, *, opened: bool) -> None:
        opening = [] if opened else self._marker(markers.open)
        if markers.always:
            plan.prompt, opening = plan.prompt + opening, []
        knobs = plan.effective.for_stage(REASONING).replace(**dict.fromkeys(ANSWER_ONLY))
        must_answer = bool(plan.knobs.constraint or (plan.tools and plan.tools.choice == REQUIRED))
        if must_answer:
            knobs = knobs.replace(min_output_tokens=self.context, max_output_tokens=None)
        closing, budget = self._marker(markers.close), reasoning_budget(plan.effective)
        phrases = self._phrases(knobs.banned_phrases)
        plan.reasoning = Reasoning(knobs, markers.close, opening, closing, budget, must_answer, phrases)

    def _marker(self, text: str) -> list[int]:
        token = self.tokenizer.find(text)
        return self.tokenizer.encode_exactly(text) if token is None else [token]

    def _plan_infill(self, plan: Plan, infill: Infill) -> None:
        if self.infill is None:
            message = "suffix needs an infill template, and none fits this model; name one with --infill-template"
            raise RequestError(message, param="suffix")
        reserved = min(plan.knobs.max_output_tokens or self.context, self.context // 4)
        plan.prompt, trimmed = self.infill.build(infill, self.context - reserved)
        plan.end_tokens = tuple(dict.fromkeys((*plan.end_tokens, *self.infill.end_tokens)))
        if trimmed:
            plan.truncated = True
            plan.warnings.append(f"to fit the context, the prompt leaves out {trimmed}")

    def _plan_grammar(self, plan: Plan) -> None:
        knobs, tools = plan.knobs, plan.tools
        # Alone first, so that its faults bear its name.
        plan.grammar = compile_grammar(knobs, self.tokenizer, seconds=self.grammar_seconds)
        if tools and (tools.choice == REQUIRED or plan.grammar):
            if tools.choice == REQUIRED and knobs.constraint:
                plan.warnings.append(f"{knobs.spelling(knobs.constraint)} does nothing, since a tool must be called")
            template = self.chat_template
            form = format_of(template.source) if template and template.uses("tools") else PLAIN
            otherwise = [] if tools.choice == REQUIRED else parts_of(knobs)
            plan.grammar = compile_calls(tools, form, self.tokenizer, otherwise, self.grammar_seconds)
        elif tools and any(function.get("strict") for function in tools.functions.values()):
            plan.warnings.append('strict arguments are enforced only when tool_choice is "required" or names a tool')

        if knobs.constraint and (plan.request.min_indent or plan.request.time_limit is not None):
            raise KnobError([knobs.fault(knobs.constraint, "cannot be combined with n_indent or t_max_predict_ms")])
        if knobs.token_healing and not plan.request.evaluate_only:
            self._plan_healing(plan)

    def _plan_healing(self, plan: Plan) -> None:
        if plan.scores_prompt or plan.tools or plan.reasoning:
            if not plan.request.knobs.token_healing:
                return  # It is the server's default, which yields to the request.
            rule = "cannot be combined with tools, reasoning, or the prompt's own logprobs"
            raise KnobError([plan.knobs.fault("token_healing", rule)])
        kept, tail = self._healer.split(plan.prompt, plan.end_tokens)
        if tail:
            plan.prompt, plan.taken_back = kept, plan.prompt[len(kept) :]
            plan.grammar = compile_grammar(plan.knobs, self.tokenizer, tail, seconds=self.grammar_seconds)
