"""What sentence-transformers' CrossEncoder makes of some pairs. With that package, running this writes it again."""

import json
from pathlib import Path

MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SCORES = Path(__file__).with_name("ms_marco.json")
_RAIN = "Rain falls on the hills of Berlin. "
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "The cat sits on the mat.",
    "naïve café, Привет мир, 你好，世界 🦊",
    "def f(x):\n\treturn {'a': [1, 22]}",
    "About 3.5 million people live in the German capital.",
    _RAIN * 80,  # Past the context.
]
QUERIES = ["How many people live in Berlin?", "où est le café", "Does it rain? " + _RAIN * 70]

if __name__ == "__main__":
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(MS_MARCO, device="cpu")
    rows = [model.predict([(query, document) for document in DOCUMENTS]) for query in QUERIES]
    SCORES.write_text(json.dumps([[round(float(score), 4) for score in row] for row in rows]) + "\n")
