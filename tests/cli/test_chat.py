"""The chat's commands, on the scripted engine. test_chat_terminal.py types them into the real program."""

import re
from contextlib import ExitStack

import pytest

from tests.pictures.files import noise
from tests.scripted import scripted_model
from trimtab import Knobs, RequestError
from trimtab.cli.chat.commands import obey
from trimtab.cli.chat.conversation import Conversation
from trimtab.cli.printing import Printer


@pytest.fixture
def chat(capsys):
    with ExitStack() as stack:

        def start(reply="Hello there", **options):
            model = stack.enter_context(scripted_model(reply, slots=1, **options))
            conversation = Conversation(model, Printer("m", as_json=False, tells_seed=True), Knobs(), is_chat=True)

            def type_in(*lines):
                """Returns what the last line printed."""
                for line in lines:
                    capsys.readouterr()
                    obey(line, conversation)
                return capsys.readouterr()

            type_in.conversation, type_in.engine = conversation, model.engine
            return type_in

        yield start


def turns(engine):
    """Those of the last prompt."""
    prompt = engine.text_in().rpartition("<|im_start|>assistant")[0]
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


@pytest.mark.parametrize(
    ("lines", "values"),
    [
        (["/set temperature 0"], {"temperature": 0}),
        (["/set top-k=3", "/set --min-p .1", "/unset top_k"], {"min_p": 0.1}),
        (["/set parameter repeat_penalty 1.1"], {"repetition_penalty": 1.1}),
        (["/set parameter num_predict 7"], {"max_output_tokens": 7}),
        (["/set max_tokens 7", "/set parameter num_predict -1"], {}),
        (["/set parameter repeat_last_n 32"], {"penalty_window": 32}),
        ([r'/set stop END "two words" "\n" it' + "'s"], {"stop": ["END", "two words", "\n", "it's"]}),
        (["/set regex =[0-9]+ a"], {"regex": "=[0-9]+ a"}),
        (["/set regex a", '/set json_schema """{"type":\n"null"}"""'], {"json_schema": {"type": "null"}}),
    ],
)
def test_knobs_are_turned_and_no_command_reaches_the_model(chat, lines, values):
    type_in = chat()
    assert type_in(*lines).out == ""
    assert type_in.conversation.knobs == Knobs(**values)
    assert type_in.engine.calls == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/set top_p 0", "top_p=0: must be"),
        ("/set temprature 0", "did you mean temperature?"),
        ("/set banned_tokens 999999", "does not exist"),
        ("/set reasoning_temperature 0", "reasoning_temperature"),
        ("/set logprobs 1", "need --json"),
        ("/set parameter num_ctx 8192", "--context"),
        ('/set stop "open', "must be texts"),
        ("/set think", "a model that reasons"),
        ("/unset", "write /unset KNOB"),
        ("/shwo", "did you mean /show?"),
        ("/load other", "trimtab run"),
        ("/again", "no reply"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(chat, line, words):
    type_in = chat()
    type_in("/set top_p 0.5")
    with pytest.raises(RequestError, match=re.escape(words)):
        type_in(line)
    assert (type_in.conversation.knobs, type_in.engine.calls) == (Knobs(top_p=0.5), [])


def test_the_knobs_in_force_are_shown_with_the_models_own(chat):
    type_in = chat(generation_config={"do_sample": True, "top_k": 20, "temperature": 0.6})
    shown = type_in("/set temperature 0.2", "/show").err
    assert re.search(r"temperature +0\.2 +yours\n +top_k +20 +default\n", shown)
    assert type_in("/unset temperature").err == "temperature is 0.6.\n"
    assert "note: dry_base does nothing" in type_in("/set dry_base 2").err
    assert type_in("/show min_p").err.startswith("min_p is 0.0.\n")


@pytest.mark.parametrize("repeatability", ["batch-invariant", "isolated"])
def test_the_last_reply_is_made_again_on_its_seed(chat, repeatability):
    type_in = chat(None, repeatability=repeatability)
    first = type_in("/set max_tokens 20", "One", "Two")
    assert type_in("/again") == first
    shorter = type_in("/set max_tokens 9", "/again")
    assert (shorter.err, len(shorter.out) < len(first.out)) == (first.err, True)
    assert first.out.startswith(shorter.out.removesuffix("\n"))
    other = type_in("/again new")
    assert other.out != shorter.out
    assert type_in("/again") == other
    assert "[seed 5;" in type_in("/set seed 5", "/again").err


def test_turns_are_kept_replaced_and_forgotten(chat):
    type_in = chat()
    type_in("/etc/hosts is what?", "/again", '/set system """Be\nbrief."""', '"""\n/bye\n"""')
    assert turns(type_in.engine) == [
        ("system", "Be\nbrief."),
        ("user", "/etc/hosts is what?"),
        ("assistant", "Hello there"),
        ("user", "/bye"),
    ]
    type_in("/clear", "Hi")
    assert turns(type_in.engine) == [("system", "Be\nbrief."), ("user", "Hi")]


def test_thinking_is_switched_in_the_template(chat):
    template = "{{ messages[-1].content }} think={{ enable_thinking }}:"
    type_in = chat(chat_template=template, reasoning_markers=("<think>", "</think>"))
    type_in("/set nothink", "Hi")
    assert type_in.engine.text_in().startswith("Hi think=False:")


def test_a_picture_goes_with_the_next_message_and_outlasts_its_file(chat, tmp_path):
    type_in = chat(sees=True)
    noise(30, 20).save(tmp_path / "a cat.png")
    type_in(f"/image '{tmp_path}/a cat.png'")
    (tmp_path / "a cat.png").write_text("no picture")
    with pytest.raises(RequestError, match=r"a cat\.png is not a PNG"):
        type_in(rf"/image {tmp_path}/a\ cat.png")
    type_in("One", "/again", "Two")
    assert [text.count("<picture 30x20>") for _, text in turns(type_in.engine)] == [1, 0, 0]
