"""Chats with SmolLM2 in the terminal. An empty line ends it."""

import itertools
import unicodedata

import jax

import fnn

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def printable(text):
    """Without the control characters by which a model's output could steer the terminal."""
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) != "Cc")


def answer(model, params, tokenizer, messages, key):
    ids, tokens, shown = tokenizer.chat(messages)["input_ids"], [], ""
    options = {"max_new_tokens": 192, "temperature": 0.3, "top_p": 0.9, "key": key}
    # With a cache of one length, only the first turn compiles.
    for new in fnn.generate_steps(model, params, ids, cache_length=1024, **options):
        tokens.append(new[0])
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # a letter can span several tokens
        print(printable(text[len(shown) :]), end="", flush=True)
        shown = text
    print()
    return shown


def main():
    model, params, _ = fnn.pretrained.load(NAME)
    tokenizer, messages = fnn.pretrained.load_tokenizer(NAME), []
    for turn in itertools.count():
        try:
            question = input("> ")
        except EOFError:
            break
        if not question:
            break
        messages.append({"role": "user", "content": question})
        text = answer(model, params, tokenizer, messages, jax.random.key(turn))
        messages.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    main()
