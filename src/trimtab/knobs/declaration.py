"""The one declaration of every knob. Checks, flags, OpenAPI, controls and the reference page derive from it."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

from trimtab.knobs import rules
from trimtab.knobs.frozen import FrozenDict, thaw
from trimtab.knobs.rules import FLAG, TEXT, TEXTS, TOKEN_IDS, Rule, integer, number, one_of

T = TypeVar("T")
Default = TypeVar("Default")
# What honours a knob: the sampler, which turns one row of logits into a token; the loop that calls it; or the code that
# turns text into the prompt and tokens into text. A plug-in in another program's loop has only the first.
Scope: TypeAlias = Literal["sampler", "loop", "text"]


@dataclass(eq=False)
class Knob(Generic[T, Default]):
    """One knob. On a `Knobs` instance it reads as the value that was set, or else the default."""

    rule: Rule[T]
    default: Default
    group: str
    scope: Scope
    description: str
    _: KW_ONLY
    aliases: tuple[str, ...] = ()  # By falling precedence, all after the knob's own name.
    slider: tuple[float, float] | None = None  # The range that people use; the rule may allow more.
    at_zero: str = ""  # What to do instead, for a knob whose 0 is a common mistake.
    name: str = field(init=False)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T | Default: ...
    def __get__(self, instance: object, owner: type) -> Self | T | Default:
        # A value that was set lives in the instance's __dict__, which Python reads first.
        return self if instance is None else self.default

    def check(self, value: object) -> T:
        try:
            return self.rule.check(value)
        except ValueError as error:
            if self.at_zero and type(value) in (int, float) and value == 0:
                raise ValueError(f"{error}; {self.at_zero}") from None
            raise

    def json_schema(self) -> dict[str, Any]:
        default = {} if self.default is None else {"default": thaw(self.default)}
        return {**thaw(self.rule.schema), "description": self.description, **default}


SAMPLING = "Sampling"
TRUNCATION = "More truncation"
PENALTIES = "Penalties"
TOKENS = "Tokens"
LENGTH = "Length and stops"
OUTPUT = "Output"
CONSTRAINT = "Constraints"
_SHARE = number(ge=0, le=1)
_MASS = number(gt=0, le=1)
_UNIT = (0.0, 1.0)
_NO_IDS: tuple[int, ...] = ()
_NO_TEXTS: tuple[str, ...] = ()


# fmt: off
class Declaration:
    """The knobs, as attributes that `Knobs` inherits."""

    temperature = Knob(number(ge=0), 1.0, SAMPLING, "sampler",
        "Divides the logits. 0 is greedy: the best token after masks, bias and penalties.", slider=(0, 2))
    top_p = Knob(_MASS, 1.0, SAMPLING, "sampler",
        "Keeps the fewest best tokens whose probability reaches this. 1 is off.",
        slider=_UNIT, at_zero="for the best token alone, use temperature 0")
    top_k = Knob(integer(ge=0), 0, SAMPLING, "sampler",
        "Keeps exactly this many best tokens. 0 is off.", slider=(0, 200))
    min_p = Knob(_SHARE, 0.0, SAMPLING, "sampler",
        "Keeps tokens at least this share as likely as the best.", slider=_UNIT)
    seed = Knob(rules.SEED, None, SAMPLING, "sampler",
        "Fixes the noise of every draw. If absent, one is drawn and reported.", aliases=("sampling_seed",))
    order = Knob(rules.STEP_NAMES, _NO_TEXTS, SAMPLING, "sampler",
        "Steps to run first. The rest follow in the default order.")
    dynatemp_range = Knob(number(ge=0), 0.0, SAMPLING, "sampler",
        "Lets the temperature move this far either way: up where the model is unsure.", slider=(0, 2))
    dynatemp_exponent = Knob(number(ge=0), 1.0, SAMPLING, "sampler",
        "The power of the normalised entropy that places the temperature in its range.", slider=(0, 4))
    smoothing_factor = Knob(number(ge=0), 0.0, SAMPLING, "sampler",
        "Bends the logits into a parabola: evens out the best tokens and sinks the tail. 0 is off.", slider=(0, 2))
    smoothing_curve = Knob(number(ge=1, le=3), 1.0, SAMPLING, "sampler",
        "Blends smoothing's parabola (1) into a cubic (3).", slider=(1, 3))
    mirostat = Knob(integer(ge=0, le=2), 0, SAMPLING, "sampler",
        "The version of mirostat, which truncates so as to hold surprise steady. 0 is off.")
    mirostat_tau = Knob(number(ge=0), 5.0, SAMPLING, "sampler",
        "The surprise that mirostat aims at, in bits.", slider=(0, 10))
    mirostat_eta = Knob(number(ge=0), 0.1, SAMPLING, "sampler",
        "How fast mirostat corrects itself.", slider=_UNIT)
    adaptive_target = Knob(number(le=1), -1.0, SAMPLING, "sampler",
        "Adaptive-p favours tokens of about this probability. A negative value is off.", slider=(-0.01, 1))
    adaptive_decay = Knob(number(ge=0, le=0.99), 0.9, SAMPLING, "sampler",
        "How much of its running average adaptive-p keeps at each token.", slider=(0, 0.99))

    typical_p = Knob(_MASS, 1.0, TRUNCATION, "sampler",
        "Keeps the fewest tokens, by how near their surprise is to the entropy, that reach this mass. 1 is off.",
        slider=_UNIT)
    tail_free_z = Knob(_MASS, 1.0, TRUNCATION, "sampler",
        "Cuts where this share of the sorted probabilities' curvature has passed. 1 is off.",
        aliases=("tfs_z",), slider=_UNIT)
    top_n_sigma = Knob(number(ge=0), 0.0, TRUNCATION, "sampler",
        "Keeps logits within this many standard deviations of the best. 0 is off.", slider=(0, 5))
    top_a = Knob(_SHARE, 0.0, TRUNCATION, "sampler",
        "Keeps probabilities of at least this times the square of the best.", slider=_UNIT)
    epsilon_cutoff = Knob(_SHARE, 0.0, TRUNCATION, "sampler",
        "Keeps probabilities of at least this.", slider=(0, 0.01))
    eta_cutoff = Knob(_SHARE, 0.0, TRUNCATION, "sampler",
        "Like epsilon, with a floor that sinks as the entropy rises.", slider=(0, 0.01))
    xtc_probability = Knob(_SHARE, 0.0, TRUNCATION, "sampler",
        "The chance, at each token, that XTC removes the best choices.", slider=_UNIT)
    xtc_threshold = Knob(_SHARE, 0.1, TRUNCATION, "sampler",
        "Of the tokens at least this likely, XTC leaves only the least likely.", slider=(0, 0.5))
    min_keep = Knob(integer(ge=0), 1, TRUNCATION, "sampler",
        "Every truncation but top-k leaves at least this many tokens, and always one.", slider=(1, 20))

    repetition_penalty = Knob(number(gt=0), 1.0, PENALTIES, "sampler",
        "Divides the positive logit, and multiplies the negative one, of each token seen. 1 is off.",
        aliases=("repeat_penalty",), slider=(0.5, 2), at_zero="1 turns it off")
    frequency_penalty = Knob(number(ge=-2, le=2), 0.0, PENALTIES, "sampler",
        "Subtracted from a token's logit for each time that it was seen.", slider=(-2, 2))
    presence_penalty = Knob(number(ge=-2, le=2), 0.0, PENALTIES, "sampler",
        "Subtracted once from the logit of each token seen.", slider=(-2, 2))
    penalize_prompt = Knob(FLAG, True, PENALTIES, "sampler",
        "The repetition penalty, DRY and the n-gram ban see the prompt.")
    count_prompt = Knob(FLAG, False, PENALTIES, "sampler",
        "The frequency and presence penalties see the prompt.")
    penalty_window = Knob(integer(ge=0), 0, PENALTIES, "sampler",
        "The repetition, frequency and presence penalties see only this many last tokens. 0 is all.",
        aliases=("repetition_window",), slider=(0, 2048))
    protected_tokens = Knob(TOKEN_IDS, _NO_IDS, PENALTIES, "sampler",
        "Tokens that no bias or penalty changes.")
    penalize_newline = Knob(FLAG, True, PENALTIES, "sampler",
        "False protects the newline token.", aliases=("penalize_nl",))
    dry_multiplier = Knob(number(ge=0), 0.0, PENALTIES, "sampler",
        "DRY's penalty on a token that would extend a repeated run. 0 is off.", slider=(0, 3))
    dry_base = Knob(number(ge=1), 1.75, PENALTIES, "sampler",
        "DRY's penalty grows by this factor with each further token of the run.", slider=(1, 4))
    dry_allowed_length = Knob(integer(ge=1), 2, PENALTIES, "sampler",
        "The length of run from which DRY applies.", slider=(1, 20))
    dry_penalty_last_n = Knob(integer(ge=0), 0, PENALTIES, "sampler",
        "DRY sees only this many last tokens. 0 is all.", slider=(0, 2048))
    dry_sequence_breakers = Knob(rules.BREAKERS, ("\n", ":", '"', "*"), PENALTIES, "sampler",
        "Texts, or runs of token ids, that DRY's runs cannot cross.")

    logit_bias = Knob(rules.BIASES, FrozenDict(), TOKENS, "sampler",
        "Added to the logits of these tokens.")
    banned_tokens = Knob(TOKEN_IDS, _NO_IDS, TOKENS, "sampler",
        "Tokens that are never drawn.")
    allowed_tokens = Knob(rules.SOME_TOKEN_IDS, None, TOKENS, "sampler",
        "The only tokens that may be drawn.", aliases=("allowed_token_ids",))
    no_repeat_ngram_size = Knob(integer(ge=0), 0, TOKENS, "sampler",
        "No run of this many tokens appears twice. 0 is off.", slider=(0, 10))
    banned_phrases = Knob(TEXTS, _NO_TEXTS, TOKENS, "loop",
        "Texts that never appear, however they are tokenized. Case matters.")
    token_healing = Knob(FLAG, False, TOKENS, "loop",
        "Takes back the prompt's last tokens and makes the model rewrite them, so a prompt may end mid-token.")
    stop_at_suffix = Knob(FLAG, False, TOKENS, "text",
        "Ends an infill where it starts to repeat the suffix, and leaves the repeat out.")
    template_date = Knob(rules.DATE, None, TOKENS, "text",
        "What a chat template's clock reads. If absent, the local time, which is reported if the template reads it.")

    max_output_tokens = Knob(integer(ge=1), None, LENGTH, "loop",
        "The most tokens to generate. If absent, the rest of the context.",
        aliases=("max_new_tokens", "max_completion_tokens", "max_tokens"))
    min_output_tokens = Knob(integer(ge=0), 0, LENGTH, "sampler",
        "End tokens, stop ids and stop strings wait until this many tokens exist.",
        aliases=("min_new_tokens", "min_tokens"))
    stop = Knob(TEXTS, _NO_TEXTS, LENGTH, "text",
        "Texts that end the output. The match that ends first wins, and the longest on a tie.")
    stop_token_ids = Knob(TOKEN_IDS, _NO_IDS, LENGTH, "loop",
        "Tokens that end the output. Their text is left out.")
    include_stop = Knob(FLAG, False, LENGTH, "text",
        "Keeps the text of the stop string or stop id.", aliases=("no_stop_trim", "include_stop_str_in_output"))
    ignore_eos = Knob(FLAG, False, LENGTH, "loop",
        "The model's end tokens may be drawn and do not end the output. Stops still do.")
    reasoning_budget_tokens = Knob(integer(ge=0), None, LENGTH, "loop",
        "The most tokens of reasoning, after which the answer must begin.", aliases=("thinking_token_budget",))

    n = Knob(integer(ge=1), 1, OUTPUT, "loop",
        "How many choices to generate. Each has its own noise.")
    skip_special_tokens = Knob(FLAG, True, OUTPUT, "text",
        "Leaves control tokens out of the text.")
    logprobs = Knob(integer(ge=0, le=20), None, OUTPUT, "loop",
        "Reports each token's log probability, with this many alternatives.")
    logprobs_mode = Knob(one_of("raw", "processed"), "raw", OUTPUT, "loop",
        "Whether log probabilities come from the model's logits or from what the steps leave.")
    trace = Knob(integer(ge=0, le=100), 0, OUTPUT, "loop",
        "Reports what each step did to this many of the best candidates, at every token. 0 is off.")

    json_schema = Knob(rules.SCHEMA, None, CONSTRAINT, "sampler",
        "The output is JSON that this schema accepts.")
    regex = Knob(TEXT, None, CONSTRAINT, "sampler",
        "The whole output matches this regular expression.")
    grammar = Knob(TEXT, None, CONSTRAINT, "sampler",
        "The output follows this GBNF or Lark grammar.", aliases=("ebnf",))
    choice = Knob(rules.CHOICES, None, CONSTRAINT, "sampler",
        "The output is one of these strings.")
# fmt: on


KNOBS: dict[str, Knob[Any, Any]] = {name: knob for name, knob in vars(Declaration).items() if isinstance(knob, Knob)}
CONSTRAINTS = tuple(name for name, knob in KNOBS.items() if knob.group == CONSTRAINT)
