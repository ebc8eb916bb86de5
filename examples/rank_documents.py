"""Ranks documents for a query by meaning, with a sentence-transformers model.

python examples/rank_documents.py "How do plants get energy?" [--file one-document-a-line.txt]
"""

import argparse
import pathlib

import numpy as np

import fnn

BATCH = 32
DOCUMENTS = [
    "Leaves turn sunlight, water and carbon dioxide into sugar.",
    "The central bank raised interest rates to slow inflation.",
    "Knead the dough for ten minutes, then let it rise in a warm place.",
    "The factory's steel plant will close next spring.",
    "A lunar eclipse happens when the Earth's shadow falls on the Moon.",
    "The striker scored twice in the second half.",
]


def embedder(name):
    model, params, _ = fnn.pretrained.load(name)
    tokenizer = fnn.pretrained.load_tokenizer(name)

    def embed(texts):
        """Vectors of length 1. Texts of like length share a batch, so that little is padding."""
        order = np.argsort([len(text) for text in texts])
        batches = np.split(order, range(BATCH, len(texts), BATCH))
        tokens = (tokenizer([texts[i] for i in b], truncate=True, multiple=32) for b in batches)
        vectors = np.concatenate([model.apply(params, batch) for batch in tokens])
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True))[np.argsort(order)]

    return embed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How do plants get energy?")
    parser.add_argument("--file", type=pathlib.Path, help="UTF-8 text with one document a line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--top", type=int, default=5)
    arguments = parser.parse_args()
    lines = arguments.file.read_text("utf-8-sig").split("\n") if arguments.file else DOCUMENTS
    documents = [line.strip() for line in lines if line.strip()]
    vectors = embedder(arguments.model)([arguments.query, *documents])
    scores = vectors[1:] @ vectors[0]
    for index in np.argsort(-scores)[: arguments.top]:
        print(f"{scores[index]:6.3f}  {documents[index]!r}")  # repr keeps control codes as text


if __name__ == "__main__":
    main()
