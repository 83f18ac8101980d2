"""Everything that can refuse a request, done on the caller's thread before the request takes a slot."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial

from trimtab.constraints import COMPILE_SECONDS
from trimtab.constraints.grammar import Grammar, compile_grammar
from trimtab.constraints.parts import parts_of
from trimtab.core.callers import Caller
from trimtab.core.messages import as_text_only
from trimtab.core.models import Runtime
from trimtab.core.precedence import check_fit, effective_knobs, refuse_warnings
from trimtab.core.request import Chat, Illustrated, Request
from trimtab.core.stages import ANSWER_ONLY, reasoning_budget, total_limit
from trimtab.errors import ContextLengthError, KnobError, RequestError, bad_field
from trimtab.knobs import CONSTRAINTS, Knobs
from trimtab.knobs.names import ANSWER, REASONING
from trimtab.knobs.sharing import SharedWork
from trimtab.local.engines.vision import PLACEHOLDER, Vision, placed_tiles
from trimtab.local.phrases import Phrases
from trimtab.local.plan import Plan, ReasoningPlan
from trimtab.local.slots import common_length
from trimtab.local.snapshots import SnapshotStore
from trimtab.local.tool_grammar import CallCompiler
from trimtab.sampling.tables import TokenTables
from trimtab.text.chat import ChatTemplate, RenderedChat
from trimtab.text.chat_builder import UNKNOWN_CALLS, ChatBuilder
from trimtab.text.formats.description import ChatFormat, ReasoningFormat
from trimtab.text.formats.known import forms_read
from trimtab.text.healing import Healer
from trimtab.text.infill.builder import InfillBuilder
from trimtab.text.infill.prompt import Infill
from trimtab.text.picture_marks import split_at
from trimtab.text.piece_index import PieceIndex
from trimtab.text.tokenizer import Tokenizer
from trimtab.text.tools import AUTO, REQUIRED

_ALWAYS_COUNTED = 2**20  # Characters. So many are tokenized in about a second.
_LONGEST_MARKER = 32  # Tokens. A marker is evaluated in one piece.


@dataclass
class Planner:
    """One model's text side. `defaults` are the server's knobs over the model's own."""

    tokenizer: Tokenizer
    context: int
    defaults: Knobs = field(default_factory=Knobs)
    chat: ChatBuilder | None = None
    infill: InfillBuilder | None = None
    strict: bool = False
    grammar_seconds: int = COMPILE_SECONDS
    snapshots: SnapshotStore | None = None  # A server sets this, for its playground.
    why_no_drafts: str = ""
    runtime: Runtime | None = None
    vision: Vision | None = None

    def __post_init__(self) -> None:
        self._healer = Healer(self.tokenizer)
        index = cache(partial(PieceIndex, self.tokenizer))
        # The prompts of one call, and the turns of one chat, bring the same long list again.
        self._phrases = lru_cache(maxsize=4)(lambda phrases: Phrases(phrases, index()) if phrases else None)
        self._tables = SharedWork[TokenTables]()
        self._grammars = SharedWork[Grammar | None](size=4)
        plain, with_tools = (self.chat.format, self.chat.with_tools.format) if self.chat else (ChatFormat(),) * 2
        self._reasoning = plain.reasoning or with_tools.reasoning
        self._calls = CallCompiler(with_tools, self.tokenizer, self.grammar_seconds)
        self._markup = self._control_tokens_in(plain.markers)
        call_texts = [text for form in forms_read(with_tools) for text in form.texts]
        self._markup_with_tools = self._control_tokens_in([*with_tools.markers, *call_texts])
        self.check(self.defaults)
        for marker in (self._reasoning.open, self._reasoning.close) if self._reasoning else ():
            if len(self.tokenizer.encode_markup(marker)) > _LONGEST_MARKER:
                raise bad_field("reasoning_markers", marker, f"must be text of 1 to {_LONGEST_MARKER} tokens")

    @property
    def chat_template(self) -> ChatTemplate | None:
        return self.chat.template if self.chat else None

    @property
    def stages(self) -> tuple[str, ...]:
        return (REASONING, ANSWER) if self._reasoning else ()

    def check(self, knobs: Knobs) -> None:
        """Raise KnobError for knobs that this model cannot take."""
        check_fit(knobs, self.stages, len(self.tokenizer))
        if knobs.reasoning_budget_tokens and not self.stages:
            raise KnobError([knobs.fault("reasoning_budget_tokens", "needs a model that reasons")])

    def plan(self, request: Request) -> Plan:
        self.check(request.knobs)
        if isinstance(request.prompt, Chat) and request.pictures and not self.vision:  # It was read without a model.
            noted = list(request.warnings)
            request = replace(request, prompt=as_text_only(request.prompt, noted), warnings=tuple(noted))
        knobs = effective_knobs(request, self.defaults)
        assert knobs.seed is not None
        answer = knobs.for_stage(ANSWER) if self.stages else knobs
        warnings = list(request.all_warnings)
        tables = self._tables_for(answer)
        plan = Plan(request, self.tokenizer, knobs, answer, tables, knobs.seed, self.tokenizer.end_tokens, warnings)

        if isinstance(request.prompt, Chat):
            self._plan_chat(plan, request.prompt)
        elif isinstance(request.prompt, Infill):
            self._plan_infill(plan, request.prompt)
        elif isinstance(request.prompt, Illustrated):
            self._plan_prompt(plan, RenderedChat([(request.prompt.text, True)]))
        else:
            plan.prompt = self._raw_prompt(request.prompt)
        if not plan.prompt:
            raise RequestError("the prompt comes to no tokens", param="prompt")
        tunes_reasoning = request.knobs.stage_keys(REASONING) or request.knobs.reasoning_budget_tokens
        if tunes_reasoning and not isinstance(request.prompt, Chat):
            warnings.append("only a chat has a reasoning stage, so the reasoning knobs do nothing here")
        self._check_length(len(plan.prompt), output=0 if request.evaluate_only else 1)
        plan.limit = min(total_limit(knobs) or self.context, self.context - len(plan.prompt))
        plan.phrases = self._phrases(answer.banned_phrases)
        plan.snapshots = self.snapshots
        self._plan_grammar(plan)
        plan.room = self.context - len(plan.prompt)
        self._plan_repeatability(plan)
        self._plan_prediction(plan)
        if self.strict:
            refuse_warnings(warnings)
        return plan

    def _plan_repeatability(self, plan: Plan) -> None:
        names_seed = plan.request.knobs.seed is not None or self.defaults.seed is not None
        if names_seed and self.runtime:
            plan.isolated = self.runtime.repeatability == "isolated"
            if self.runtime.why_unrepeatable:
                plan.warnings.append(f"seed may not give the same text again, since {self.runtime.why_unrepeatable}")

    def _plan_prediction(self, plan: Plan) -> None:
        text = plan.request.prediction
        if not isinstance(text, str):
            raise bad_field("prediction", text, "must be a string")
        if text:
            # No reply could reach what lies beyond the context.
            plan.prediction = self.tokenizer.encode(text[: self.context * self.tokenizer.longest_piece])[: self.context]
            if why := "on this engine drafts would change a seed's text" if plan.isolated else self.why_no_drafts:
                plan.warnings.append(f"prediction does nothing, since {why}")

    def _tables_for(self, knobs: Knobs) -> TokenTables:
        make = partial(TokenTables, knobs, len(self.tokenizer), self.tokenizer)
        return self._tables.result(TokenTables.sources(knobs), make)

    def _compile(self, knobs: Knobs, tenant: str, prefix: str = "") -> Grammar | None:
        seconds = self.grammar_seconds
        return compile_grammar(knobs, self.tokenizer, prefix, seconds=seconds, takes_back=True, tenant=tenant)

    def _grammar_for(self, knobs: Knobs, tenant: str) -> Grammar | None:
        sources = [tenant, *(getattr(knobs, name) for name in CONSTRAINTS)]
        return self._grammars.result(sources, partial(self._compile, knobs, tenant))

    def _control_tokens_in(self, texts: Iterable[str]) -> frozenset[int]:
        names = self.tokenizer.special_pattern.findall(" ".join(texts))
        return frozenset(token for token in map(self.tokenizer.find, names) if token is not None)

    def _check_length(self, tokens: int, output: int) -> None:
        if tokens + output > self.context:
            message = f"the prompt is {tokens} tokens, which leaves no room in a context of {self.context} tokens"
            raise ContextLengthError(f"{message} (--context)", prompt_tokens=tokens, context=self.context)

    def _check_characters(self, count: int) -> None:
        """Refuse a huge text that cannot fit however it is tokenized. It goes uncounted."""
        least = count // self.tokenizer.longest_piece
        if count > _ALWAYS_COUNTED and least > self.context:
            message = f"the prompt is at least {least} tokens, which leaves no room in a context of {self.context}"
            raise ContextLengthError(f"{message} (--context)", context=self.context)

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

    def _plan_prompt(self, plan: Plan, rendered: RenderedChat) -> None:
        """Its tokens, among which are its pictures' placeholders."""
        request = plan.request
        text = rendered.text
        self._check_characters(len(text))
        pictures = {}
        for picture in request.pictures:
            assert self.vision is not None
            if request.echo:
                raise RequestError("a prompt that has a picture cannot be echoed or scored", param=picture.where)
            pictures[picture.mark] = self.vision.prepare(picture, request.caller)
        plan.prompt = rendered.tokens(self.tokenizer, {mark: picture.tokens for mark, picture in pictures.items()})
        plan.tiles = placed_tiles(
            plan.prompt, [pictures[part] for part in split_at(pictures, text) if part in pictures]
        )

    def _plan_chat(self, plan: Plan, chat: Chat) -> None:
        if self.chat is None:
            message = "this model has no chat template; send a completion, or give one with --chat-template"
            raise RequestError(message, param="messages")
        self._check_characters(sum(len(message["content"]) for message in chat.messages))
        date = plan.effective.template_date
        marks = [picture.mark for picture in chat.pictures]
        prompt = self.chat.build(
            chat.messages, chat.tools, chat.variables, continue_final=chat.continue_final, date=date, marks=marks
        )
        if prompt.date:
            plan.effective = plan.effective.over(Knobs(template_date=prompt.date))
        text = prompt.rendered.text
        self._plan_prompt(plan, prompt.rendered)
        if plan.request.caller != Caller():  # A library's calls all have one caller.
            preamble = self.chat.preamble(chat.messages, chat.tools, chat.variables, prompt.date)
            plan.preamble = common_length(plan.prompt, preamble.tokens(self.tokenizer))
        plan.tools = chat.tools
        plan.warnings += prompt.warnings
        builder = self.chat.with_tools if chat.tools else self.chat
        if builder.has_unknown_calls and chat.tools and chat.tools.choice == AUTO and not plan.knobs.constraint:
            plan.warnings.append(UNKNOWN_CALLS)

        reply_format = builder.format
        reasoning = reply_format.reasoning
        stage = reasoning.stage_after(text) if reasoning else None
        if chat.continue_final and stage != REASONING:  # The reply is past its headers.
            reply_format = ChatFormat(calls=reply_format.calls, markup=reply_format.all_markup)
        elif reasoning and stage != ANSWER:
            self._plan_reasoning(plan, reasoning, opened=stage == REASONING, off=prompt.reasoning_off)
        if chat.tools or reply_format.reasoning or reply_format.all_markup:
            plan.reply_format = reply_format
            plan.markup = self._markup_with_tools if chat.tools else self._markup

    def _plan_reasoning(self, plan: Plan, markers: ReasoningFormat, *, opened: bool, off: bool) -> None:
        if markers.always and not opened:
            plan.prompt += self.tokenizer.encode_markup(markers.open)
        knobs = plan.effective.for_stage(REASONING).replace(**dict.fromkeys(ANSWER_ONLY))
        must_answer = bool(plan.knobs.constraint or (plan.tools and plan.tools.choice == REQUIRED))
        if must_answer:
            knobs = knobs.replace(min_output_tokens=self.context, max_output_tokens=None)
        plan.reasoning = ReasoningPlan(
            knobs=knobs,
            tables=self._tables_for(knobs),
            open=markers.open.strip().encode(),
            close=markers.close.encode(),
            before_close=markers.before_close,
            opened=opened or markers.always,
            budget=0 if off else reasoning_budget(plan.effective),
            must_answer=must_answer,
            phrases=self._phrases(knobs.banned_phrases),
        )

    def _plan_infill(self, plan: Plan, infill: Infill) -> None:
        if self.infill is None:
            message = "suffix needs an infill template, and none fits this model; name one with --infill-template"
            raise RequestError(message, param="suffix")
        reserved = min(plan.knobs.max_output_tokens or self.context, self.context // 4)
        plan.prompt, plan.infill_prefix, trimmed = self.infill.build(infill, self.context - reserved)
        plan.end_tokens = tuple(dict.fromkeys((*plan.end_tokens, *self.infill.end_tokens)))
        if trimmed:
            plan.truncated = True
            plan.warnings.append(f"to fit the context, the prompt leaves out {trimmed}")

    def _plan_grammar(self, plan: Plan) -> None:
        knobs = plan.knobs
        tools = plan.tools
        tenant = plan.request.caller.tenant
        # Alone first, so that its faults bear its name.
        plan.grammar = plan.answer_grammar = self._grammar_for(knobs, tenant)
        header = plan.reply_format.answer if plan.reply_format else ""
        if tools and tools.choice == REQUIRED:
            if knobs.constraint:
                plan.warnings.append(f"{knobs.spelling(knobs.constraint)} does nothing, since a tool must be called")
            plan.grammar = self._calls.required(tools, tenant)
        elif tools and knobs.constraint:
            plan.grammar = self._calls.required(tools, tenant, otherwise=parts_of(knobs), header=header)
        elif header and knobs.constraint:
            plan.grammar = self._calls.answer(header, parts_of(knobs), tenant)
        if tools and tools.choice == AUTO:  # Even under a constraint, whose own text may hold a call.
            plan.optional_calls = self._calls.optional(tools, tenant)
        enforced = plan.grammar or (plan.optional_calls.grammar if plan.optional_calls else None)
        plan.warnings += enforced.warnings if enforced else ()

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
        # The model goes on from the prefix, wherever that stands. Some token must stay, for it to go on from.
        text = range(len(plan.prompt)) if plan.infill_prefix is None else plan.infill_prefix
        markers = (*plan.end_tokens, PLACEHOLDER)
        plan.taken_back = self._healer.loose_end(plan.prompt[max(text.start, 1) : text.stop], markers)
        if plan.taken_back:
            del plan.prompt[text.stop - len(plan.taken_back) : text.stop]
            tail = self.tokenizer.decode(plan.taken_back)
            plan.grammar = plan.answer_grammar = self._compile(plan.knobs, plan.request.caller.tenant, tail)
