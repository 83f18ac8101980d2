import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer as Source

from tests.conftest import SMOL
from tests.scripted import scripted_model
from tests.text.conftest import sentencepiece
from trimtab import Knobs, Tokenizer

TEXT = "def f():\n\treturn 'naïve 🦊' <|im_end|>"


def test_a_huggingface_tokenizer_agrees_with_the_engines(smol):
    source = Source.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    wrapped = Tokenizer.from_huggingface(source, end_tokens=[2], vocab_size=49_160)
    assert wrapped.pieces == [*smol.tokenizer.pieces, *[b""] * 8]
    assert (wrapped.special, wrapped.bos) == (smol.tokenizer.special, None)
    for parse in (True, False):
        tokens = wrapped.encode(TEXT, parse_special=parse)
        assert tokens == smol.tokenizer.encode(TEXT, parse_special=parse)
        assert (2 in tokens, wrapped.decode(tokens)) == (parse, TEXT)
    with pytest.raises(ValueError, match="end_tokens"):
        Tokenizer.from_huggingface(source)


@pytest.mark.parametrize("text", ["", "a", " a b", "\n", "☺", TEXT])
def test_sentencepiece_can_encode_without_its_space(text):
    tokenizer = sentencepiece()
    assert tokenizer.decode(tokenizer.encode(text)) == (text and f" {text}")
    assert tokenizer.decode(tokenizer.encode_exactly(text)) == text


def test_sentencepieces_space_opens_a_completion_but_not_a_message():
    tokenizer, messages = sentencepiece(), [{"role": "user", "content": "?"}]
    with scripted_model(
        tokenizer.encode("a b"), tokenizer=tokenizer, chat_template="{{ messages[0].content }}"
    ) as model:
        assert (model.complete("?").text, model.chat(messages).text) == (" a b", "a b")
        assert model.chat(messages, Knobs(choice=["b a"])).text == "b a"
