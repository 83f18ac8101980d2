"""Dividing a request: what the upstream is asked for, what the gateway supplies, and what is refused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import permutations
from typing import TYPE_CHECKING

from trimtab.apis.upstream import Upstream, UpstreamModel
from trimtab.apis.values import ANY_OBJECT
from trimtab.apis.writing import Loss, Translation
from trimtab.core.events import Count
from trimtab.core.messages import as_text_only
from trimtab.core.output import needs_acceptor
from trimtab.core.precedence import check_fit, effective_knobs, refuse_warnings
from trimtab.core.request import Chat, Request
from trimtab.errors import KnobError, RequestError
from trimtab.knobs import CONSTRAINTS, Knobs
from trimtab.knobs.sharing import SharedWork
from trimtab.server.gateway.chats import call_schema, fit_chat, taken
from trimtab.server.gateway.infill import markers_of, render
from trimtab.server.gateway.sharing import SharedCache
from trimtab.text.fitting import WITHOUT_TOOLS, fit_messages
from trimtab.text.formats.description import ChatFormat
from trimtab.text.infill.prompt import Infill
from trimtab.text.infill.template import InfillTemplate
from trimtab.text.tokenizer import Tokenizer
from trimtab.text.tools import REQUIRED, Toolset

if TYPE_CHECKING:
    from trimtab.constraints.grammar import Grammar

_ONE_CHOICE = Knobs(n=1)
_NO_STOPS = Knobs(stop=[])
_STOP_LEFT_OUT = Knobs(include_stop=False)
_NO_SUFFIX_STOP = Knobs(stop_at_suffix=False)
_ONE_TOKEN = Knobs(max_output_tokens=1, min_output_tokens=0)
_ONE_ALTERNATIVE = Knobs(logprobs=1)
UNSUPPORTED = "unsupported"  # The code of a refusal.
_GRAMMARS = SharedWork["Grammar | None"](size=4)  # So that a failure, which may be slow, happens once for all prompts.


@dataclass
class UpstreamPlan:
    request: Request
    knobs: Knobs  # The effective ones.
    sent: Request  # What is left for the upstream to do.
    warnings: list[str]
    stops: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()  # Each one ends an infill.
    has_breaks: bool = False  # The prompt holds `infill.BREAK`, which the model may copy.
    tools: Toolset | None = None
    reply_format: ChatFormat | None = None  # By which the gateway itself reads the text.
    parses_calls: bool = False
    grammar: Grammar | None = None  # Says where constrained text may end.
    own_names: dict[str, str] = field(default_factory=dict)  # Of the tools, by those that the upstream knows.
    unsent_ending: str = ""  # Of the message that is continued.
    full_at: int | None = None  # So many tokens fill the context of an upstream that might write on.
    hides_cached_count: bool = False  # It would tell of other callers' prompts.
    uncounted: set[Count] = field(default_factory=set)  # By the upstream, in any choice so far.
    first: Translation = field(init=False)  # For choice 0.

    @property
    def needs_grammar(self) -> bool:
        """A whole reply is checked against a schema without one."""
        return needs_acceptor(self.knobs) or self.knobs.constraint not in (None, "json_schema")


@dataclass
class UpstreamPlanner:
    upstream: Upstream
    preset: Knobs
    infill_template: InfillTemplate | None
    strict: bool
    chat_format: ChatFormat | None = None
    fresh_seeds: bool = True  # Whether the upstream is sent a seed that nobody asked for.
    shared_cache: SharedCache = field(default_factory=SharedCache)

    def check_preset(self, remote: UpstreamModel) -> None:
        """Raise if neither a chat nor a completion can honour it, since every request would then fail."""
        try:
            self._translate(Request(Chat([{"role": "user", "content": " "}])), remote)
        except RequestError:
            self._translate(Request(" "), remote)

    def plan(self, request: Request, remote: UpstreamModel) -> UpstreamPlan:
        hides_cached_count = False
        if not remote.keeps_callers_apart:
            may_read = self.shared_cache.admit(request.caller)
            if self.upstream.may_skip_cache and not may_read:
                request = replace(request, reuse_cache=False)
            else:
                hides_cached_count = self.shared_cache.has_several_callers
        plan = self._translate(request, remote)
        plan.hides_cached_count = hides_cached_count
        if self.strict:
            refuse_warnings(plan.warnings)
        return plan

    def write(self, plan: UpstreamPlan, request: Request, remote: UpstreamModel) -> Translation:
        """`request` is the plan's `sent`, or what has become of it."""
        outgoing = self._written(plan, request, remote)
        if self.strict:
            refuse_warnings(plan.warnings)
        return outgoing

    def compile_constraint(self, plan: UpstreamPlan, seconds: int) -> None:
        """For a plan that needs a grammar. It is slow, so it belongs on a thread."""
        knobs = plan.knobs
        tenant = plan.request.caller.tenant
        sources = [tenant, *(getattr(knobs, name) for name in CONSTRAINTS)]
        plan.grammar = _GRAMMARS.result(sources, partial(_byte_grammar, knobs, seconds, tenant))
        why = "since only the upstream can tell when this constraint is met"
        if plan.grammar is None and needs_acceptor(knobs):
            self.warn(plan, f"{knobs.spelling('stop' if knobs.stop else 'stop_at_suffix')} is not applied, {why}")
        if plan.grammar is None and knobs.json_schema is None:
            self.warn(plan, f"the reply is not checked, {why}")

    def warn(self, plan: UpstreamPlan, warning: str) -> None:
        if self.strict:
            refuse_warnings([warning])
        if warning not in plan.warnings:
            plan.warnings.append(warning)

    def is_asked(self, request: Request, knob: str) -> bool:
        """Whether the client or the operator set a knob, and not the defaults of the client's dialect."""
        return knob in request.knobs.given or knob in self.preset.given

    def _translate(self, request: Request, remote: UpstreamModel) -> UpstreamPlan:
        knobs = effective_knobs(request, self.preset)
        # Where only the plug-in is missing, a stage's knobs are refused with the others that need it.
        lacks_plugin = self.upstream.at_best.has_plugin and not remote.has_plugin
        check_fit(knobs, self.upstream.at_best.stages if lacks_plugin else remote.stages, remote.vocab_size)
        sent = Request(request.prompt, knobs, reuse_cache=request.reuse_cache, prediction=request.prediction)
        plan = UpstreamPlan(request, knobs, sent, list(request.all_warnings))

        if isinstance(request.prompt, Chat):
            self._plan_tools(plan, request.prompt, remote)
            if request.prompt.continue_final:
                plan.unsent_ending = self.upstream.unsent_ending(request.prompt, remote)
        elif isinstance(request.prompt, Infill):
            self._plan_infill(plan, request.prompt)
        elif not request.prompt:
            raise RequestError("a gateway cannot continue an empty prompt", param="prompt")
        if not self.fresh_seeds and not self.is_asked(request, "seed"):
            plan.sent = replace(plan.sent, knobs=plan.sent.knobs.replace(seed=None))
        if knobs.n > 1:
            _override(plan, _ONE_CHOICE)
        if request.echo:
            self._plan_echo(plan)
        if request.evaluate_only:
            _override(plan, _ONE_TOKEN)  # Few upstreams can generate nothing, so one token is drawn and dropped.
            plan.sent = replace(plan.sent, knobs=plan.sent.knobs.replace(reasoning_budget_tokens=None))
        if knobs.stop_at_suffix:
            _override(plan, _NO_SUFFIX_STOP)  # The output pipeline applies it.
        self._plan_stops(plan)
        if self.upstream.may_shift:
            plan.full_at = remote.context
        plan.first = self._written(plan, plan.sent, remote)
        return plan

    def _written(self, plan: UpstreamPlan, request: Request, remote: UpstreamModel) -> Translation:
        prompt = request.prompt
        if isinstance(prompt, Chat) and prompt.pictures and remote.info.sees is False:
            noted: list[str] = []
            prompt = as_text_only(prompt, noted)
            plan.warnings += [warning for warning in noted if warning not in plan.warnings]
        if isinstance(prompt, Chat):
            prompt = fit_chat(prompt, remote, wants_any_json=request.knobs.json_schema == ANY_OBJECT)
        request = replace(request, prompt=prompt, knobs=remote.within_limit(request.knobs))
        outgoing = self.upstream.write(request, remote, plan.markers)
        caller = plan.request.caller
        if caller.tenant or caller.user:
            outgoing.body.update(self.upstream.caller_fields(caller, remote, outgoing.route))
        self._judge_losses(plan, outgoing.losses, remote)
        return outgoing

    def _plan_tools(self, plan: UpstreamPlan, chat: Chat, remote: UpstreamModel) -> None:
        plan.tools = tools = chat.tools
        required = tools is not None and tools.choice == REQUIRED
        plan.reply_format = None if plan.knobs.constraint else self.chat_format
        if remote.knows_tools and (self.upstream.forces_calls or not required):
            plan.parses_calls = bool(tools and plan.reply_format and plan.reply_format.calls)
            plan.own_names = {taken(name, remote.tool_name): name for name in (tools.functions if tools else ())}
            return
        own_forms = self.chat_format.calls if self.chat_format and not required else ()
        messages = fit_messages(chat.messages, tools.callable_tools if tools else (), WITHOUT_TOOLS, *own_forms[:1])
        plan.sent = replace(plan.sent, prompt=replace(chat, messages=messages, tools=None))
        if tools:
            plan.reply_format = self.chat_format or ChatFormat()
            plan.parses_calls = True
        if tools and plan.knobs.constraint:
            rule = "cannot be combined with tools, which the gateway itself must supply for this upstream"
            raise KnobError([plan.knobs.fault(plan.knobs.constraint, rule)])
        if tools and required:
            _override(plan, Knobs(json_schema=call_schema(tools)))

    def _plan_infill(self, plan: UpstreamPlan, infill: Infill) -> None:
        if self.infill_template is None:
            return
        text, broken = render(self.infill_template, infill)
        plan.sent = replace(plan.sent, prompt=text)
        plan.markers = markers_of(self.infill_template)
        if broken:
            plan.has_breaks = True
            plan.warnings.append(f"a zero-width space was put inside {', '.join(broken)}, to keep it ordinary text")

    def _plan_echo(self, plan: UpstreamPlan) -> None:
        if plan.knobs.logprobs is None:
            if not isinstance(plan.sent.prompt, str):
                raise RequestError("a gateway has no tokenizer, so it can echo only text", param="echo")
        elif not self.upstream.scores_prompts:
            raise RequestError("of the upstreams, only vLLM and SGLang score a prompt", param="echo")
        else:
            plan.sent = replace(plan.sent, echo=True)
            if not plan.knobs.logprobs:  # SGLang scores a prompt only when asked for alternatives.
                _override(plan, _ONE_ALTERNATIVE)

    def _plan_stops(self, plan: UpstreamPlan) -> None:
        knobs = plan.knobs
        request = plan.request
        if not plan.sent.knobs.constraint:
            plan.stops = knobs.stop
        elif request.min_indent or request.time_limit is not None:
            raise RequestError("a gateway cannot end constrained text by indentation or time")
        if knobs.stop and not self._may_pass_stops(plan):
            _override(plan, _NO_STOPS)
        if knobs.include_stop and not knobs.stop_token_ids:
            _override(plan, _STOP_LEFT_OUT)

    def _may_pass_stops(self, plan: UpstreamPlan) -> bool:
        """Only where the upstream cannot end the text anywhere else than the gateway would."""
        return (
            0 < len(plan.stops) <= self.upstream.most_stops
            and not (plan.knobs.include_stop or plan.knobs.min_output_tokens or plan.reply_format or plan.tools)
            and not plan.knobs.stop_at_suffix
            and not any(inner in outer for inner, outer in permutations(plan.stops, 2))
        )

    def _judge_losses(self, plan: UpstreamPlan, losses: Sequence[Loss], remote: UpstreamModel) -> None:
        """Nobody asked for the defaults of the client's dialect, so losing one of those is only a warning."""
        refused = []
        for loss in losses:
            if loss.knob == "parallel_tool_calls":  # The relay drops a call too many.
                continue
            if loss.knob == "seed" and not self.is_asked(plan.request, "seed"):  # It was only drawn.
                continue
            is_default = loss.knob in plan.request.defaults.to_dict() and not self.is_asked(plan.request, loss.knob)
            if loss.kind == "impossible" and not is_default:
                refused.append(loss)
            elif (warning := _described(loss, plan.knobs)) not in plan.warnings:
                plan.warnings.append(warning)
        if not refused:
            return
        names = [loss.knob for loss in refused]
        reasons = [_described(loss, plan.knobs) for loss in refused]
        if "suffix" in names:
            reasons.append("name a template with --infill-template")
        if advice := self.upstream.advice(names, remote):
            reasons.append(advice)
        raise RequestError("; ".join(reasons), param=plan.knobs.spelling(names[0]), code=UNSUPPORTED)


def _described(loss: Loss, knobs: Knobs) -> str:
    return str(loss._replace(knob=knobs.spelling(loss.knob)))


def _override(plan: UpstreamPlan, knobs: Knobs) -> None:
    plan.sent = replace(plan.sent, knobs=knobs.over(plan.sent.knobs))


def _byte_grammar(knobs: Knobs, seconds: int, tenant: str) -> Grammar | None:
    """None for one that only the upstream can compile, such as a grammar that names the model's tokens."""
    from trimtab.constraints.grammar import compile_grammar  # Few gateways ever need llguidance.

    try:
        return compile_grammar(knobs, _byte_tokenizer(), seconds=seconds, takes_back=True, tenant=tenant)
    except KnobError:
        return None


@cache
def _byte_tokenizer() -> Tokenizer:
    pieces = [bytes([byte]) for byte in range(256)]
    end = len(pieces)
    return Tokenizer([*pieces, b"<|end|>"], lambda text, _: list(text.encode()), end_tokens=[end], special=[end])
