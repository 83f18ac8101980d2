"""What sentence-transformers makes of some texts. With that package installed, running this module writes it again."""

import tempfile
from pathlib import Path

import numpy as np

from tests.embedding.variants import MINILM, VARIANTS, write_variant

VECTORS = Path(__file__).with_name("minilm.npy")
TEXTS = [
    "The cat sits on the mat.",
    "A kitten is resting on a rug.",
    "Interest rates rose by 0.25% in March; markets didn't move.",
    "naïve café, Привет мир, 你好，世界 🦊",
    "def f(x):\n\treturn {'a': [1, 22]}",
    "",
    "Rain falls on the hills. " * 80,  # Past the 256 tokens at which it is cut.
]
VARIANT_VECTORS = Path(__file__).with_name("variants.npz")
VARIANT_TEXTS = [TEXTS[2], " Naïve Title[SEP]Its [MASK] abstract.\n", ""]
EVERY = 8  # Only every so many values of a variant's vectors are stored.

if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer

    np.save(VECTORS, SentenceTransformer(MINILM, device="cpu").encode(TEXTS))
    vectors = {}
    for name, variant in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = SentenceTransformer(str(write_variant(Path(folder), variant.files)), device="cpu")
            vectors[name] = model.encode(VARIANT_TEXTS, **variant.options)[:, ::EVERY]
    np.savez_compressed(VARIANT_VECTORS, **vectors)
