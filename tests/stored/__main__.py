"""`python -m tests.stored` pins the catalogue anew. A changed name or shape breaks users' files."""

from tests.stored import PINS, catalogued

blocks = ["\n  ".join([source, *arrays]) for source, arrays in sorted(catalogued().items())]
PINS.write_text("\n\n".join(blocks) + "\n", "utf-8")
