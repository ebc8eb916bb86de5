"""Models, tokenizers and image processors from the Hugging Face hub, or from a folder."""

from fnn.pretrained.images import ImageProcessor, load_image_processor
from fnn.pretrained.loading import load
from fnn.pretrained.text import Tokenizer, load_tokenizer

__all__ = ["ImageProcessor", "Tokenizer", "load", "load_image_processor", "load_tokenizer"]
