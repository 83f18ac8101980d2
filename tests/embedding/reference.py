"""What sentence-transformers makes of some texts. With that package installed, running this module writes it again."""

from pathlib import Path

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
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

if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer

    np.save(VECTORS, SentenceTransformer(MINILM, device="cpu").encode(TEXTS))
