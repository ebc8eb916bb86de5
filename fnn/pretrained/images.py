"""Turns pictures into the pixels that an `ImageModel` was trained on."""

import dataclasses
from typing import Annotated, Any, Literal

import numpy as np

from fnn.core.errors import CheckpointError, ShapeError, describe
from fnn.core.fields import Finite, Positive, Require, Size
from fnn.core.files import FilePath
from fnn.extras import library
from fnn.pretrained.source import Settings, Source

Share = Annotated[Positive, Require(lambda x: x <= 1, "a number above 0 and at most 1")]
UNCROPPED = 384  # from this size on, ConvNeXT's processor stretches a picture and does not crop it
MAX_PIXELS = 2**27  # of a picture once it is resized, which a very thin one may exceed


@dataclasses.dataclass(frozen=True)
class ImageProcessor:
    """Resizes to `size`, crops the centre to `crop`, and gives `(scale * pixel - mean) / std`.

    Both are `(height, width)`, or None to leave that step out. An int `size` is the shorter edge.
    `resample` is one of Pillow's filters.
    """

    size: int | tuple[int, int] | None
    crop: tuple[int, int] | None
    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, images: Any) -> dict[str, np.ndarray]:
        """`pixel_values`, float32 `[images, channels, height, width]`.

        It takes one picture or a list, each a Pillow image or uint8 `[height, width, channels]`.
        """
        is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", 3) == 4
        pictures = [self._sized(image) for image in (images if is_batch else [images])]
        if len(shapes := {picture.shape for picture in pictures}) != 1:
            raise ShapeError(f"got pictures of the sizes {sorted(shapes)}, wanted one size")
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        pixels = (np.stack(pictures).astype(np.float32) * self.scale - mean) / std
        return {"pixel_values": np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))}

    def _sized(self, image: Any) -> np.ndarray:
        pillow = library("PIL.Image", "pretrained")
        if not isinstance(image, pillow.Image):
            array = np.asarray(image)
            if (
                array.dtype != np.uint8
                or array.ndim < 2
                or array.shape[2:] not in ((), (1,), (3,), (4,))
            ):
                raise ShapeError(
                    f"got {describe(image)}, wanted a Pillow image or uint8 [height, width, 3]"
                )
            image = pillow.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
        if image.mode[0] in "IF" or 0 in image.size:  # Pillow would clip these modes to 255
            raise ShapeError(f"got {image.size} pixels of mode {image.mode}, wanted 8-bit pixels")
        image = image.convert("L" if len(self.mean) == 1 else "RGB")
        if isinstance(self.size, int):
            size = [self.size * edge // min(image.size) for edge in image.size]
            if size[0] * size[1] > MAX_PIXELS:
                raise ShapeError(f"got a picture of {image.size} pixels, which is too thin")
            image = image.resize(size, self.resample)
        elif self.size:
            image = image.resize(self.size[::-1], self.resample)
        if self.crop:
            height, width = self.crop
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.atleast_3d(np.asarray(image))


def load_image_processor(name: FilePath, *, revision: str | None = None) -> ImageProcessor:
    """The image processor of a checkpoint on the Hugging Face hub or in a folder."""
    source = Source(name, revision)
    files = source.fetch("preprocessor_config.json", "config.json")
    if "preprocessor_config.json" not in files:
        raise CheckpointError(f"{source.name}: has no preprocessor_config.json")
    s, model = Settings.read(files, "preprocessor_config.json"), Settings.read(files, "config.json")
    endings = "ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor"
    kinds = {kind + ending: kind for kind in ("ViT", "ConvNext") for ending in endings}
    usual = {"vit": "ViTImageProcessor", "resnet": "ConvNextImageProcessor"}
    key = s.first_of("image_processor_type", "feature_extractor_type")
    is_vit = s.choice(key, kinds, usual.get(model.get("model_type", str, ""))) == "ViT"
    s.only(do_pad=False)

    size, crop = None, _size(s, "crop_size") if s.get("do_center_crop", bool, False) else None
    if s.get("do_resize", bool, True) and is_vit:
        size = _size(s, "size", 224)
    elif s.get("do_resize", bool, True):
        s.only(do_center_crop=False)
        edge = _size(s, "size", UNCROPPED, square=False)
        if not isinstance(edge, int):
            s.refuse("size", "a shortest_edge")
        shrunk = int(edge / s.get("crop_pct", Share, 0.875))
        size, crop = (shrunk, (edge, edge)) if edge < UNCROPPED else ((edge, edge), None)
    if isinstance(crop, int):
        s.refuse("crop_size", "a height and a width")
    channels = model.get("num_channels", Literal[1, 3], 3)
    normalises = s.get("do_normalize", bool, True)

    def each_channel(key: str, hint: Any, off: float) -> tuple[float, ...]:
        value = s.get(key, hint | tuple[hint, ...], 0.5) if normalises else off
        values = value if isinstance(value, tuple) else (value,) * channels
        return values if len(values) == channels else s.refuse(key, f"{channels} numbers")

    return ImageProcessor(
        size,
        crop,
        s.get("resample", Literal[0, 1, 2, 3, 4, 5], 2 if is_vit else 3),
        s.get("rescale_factor", Positive, 1 / 255) if s.get("do_rescale", bool, True) else 1.0,
        each_channel("image_mean", Finite, 0.0),
        each_channel("image_std", Positive, 1.0),
    )


def _size(s: Settings, key: str, default: Any = None, square: bool = True) -> Any:
    """`(height, width)`, or the shorter edge. Older files give one number for either."""
    size = s.get(key, Size | tuple[Size, Size] | dict[str, Size | None], default)
    if isinstance(size, int | tuple):
        return (size, size) if square and isinstance(size, int) else size
    edges = {name: edge for name, edge in (size or {}).items() if edge}
    if edges.keys() == {"height", "width"}:
        return edges["height"], edges["width"]
    if edges.keys() != {"shortest_edge"}:
        s.refuse(key, "a height and a width, or a shortest_edge")
    return edges["shortest_edge"]
