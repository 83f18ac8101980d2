from tokenizers import Tokenizer as Source
from tokenizers import decoders, models, normalizers, processors

from trimtab import Tokenizer


def sentencepiece(controls=()):
    """Puts a space before any text, as Llama's does."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    source = Source(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    source.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    source.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    source.add_special_tokens(["<s>", "</s>", *controls])
    source.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer.from_huggingface(source, end_tokens=[1])
