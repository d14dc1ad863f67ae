"""An image folder, held in memory and served as batches."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from latency_tables.errors import InputError, listing

MAX_BYTES = 8 * 2**30
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, as OFA's checkpoints expect
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 5000
_NOT_IMAGES = (".txt", ".csv", ".json", ".md", ".xml", ".db", ".ini")


class Images(NamedTuple):
    pixels: Tensor  # uint8: images x height x width x 3
    labels: Tensor

    def take(self, chosen: Tensor | slice) -> "Images":
        return Images(self.pixels[chosen], self.labels[chosen])

    def batches(self, size: int) -> Iterator["Images"]:
        return (self.take(slice(at, at + size)) for at in range(0, len(self.labels), size))

    def shifted(self, rng: torch.Generator) -> "Images":
        """Each one moved by up to an eighth of its side, and half of them mirrored."""
        count, side = self.pixels.shape[:2]
        moves = torch.randint(-(side // 8), side // 8 + 1, (2, count, 1), generator=rng)
        rows, columns = (torch.arange(side) + moves).clamp(0, side - 1)
        columns = torch.where(torch.rand(count, 1, generator=rng) < 0.5, columns, columns.flip(1))
        each = torch.arange(count)[:, None, None]
        return Images(self.pixels[each, rows[:, :, None], columns[:, None]], self.labels)

    def inputs(self, resolution: int, device: torch.device) -> Tensor:
        x = self.pixels.to(device).float() / 255
        x = ((x - x.new_tensor(MEAN)) / x.new_tensor(STD)).permute(0, 3, 1, 2)
        side = x.shape[-1]
        if side == resolution:
            return x
        return functional.interpolate(
            x, resolution, mode="bilinear", antialias=side > 1.5 * resolution
        )


class ImageFolder:
    """`<class>/*`, or `train/<class>/*` with an optional `test/<class>/*`."""

    def __init__(self, path: Path, resolution: int) -> None:
        if not path.is_dir():
            raise InputError(f"there is no image folder {path}")
        parts = {child.name.lower(): child for child in _visible(path) if child.is_dir()}
        source, self._test = (
            (parts["train"], parts.get("test")) if "train" in parts else (path, None)
        )
        self.classes = [child.name for child in _visible(source) if child.is_dir()]
        if len(self.classes) < 2:
            raise InputError(f"{source} needs a folder of images for each class, and two or more")
        files = self._files(source)
        if len(files) < 10:
            raise InputError(f"{source} has {len(files)} images; training needs at least 10")
        # Small images stay small, and are enlarged a batch at a time.
        self._side = min(
            resolution, max(min(_open(file).size) for file, _ in files[:: len(files) // 10])
        )
        order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0)).tolist()
        self.everything = self._load([files[at] for at in order])
        held = min(int(_HELD_OUT_SHARE * len(files)), _MAX_HELD_OUT)
        self.held_out, self.training = (
            self.everything.take(slice(held)),
            self.everything.take(slice(held, None)),
        )

    def test(self) -> Images | None:
        """Read only when asked for, so that a search cannot see it."""
        return self._load(self._files(self._test)) if self._test else None

    def _files(self, folder: Path) -> list[tuple[Path, int]]:
        files = []
        for child in (child for child in _visible(folder) if child.is_dir()):
            if child.name not in self.classes:
                raise InputError(
                    f"{child} is none of the training classes: {listing(self.classes)}"
                )
            found = [
                file
                for file in _visible(child, "**/*")
                if file.is_file() and file.suffix.lower() not in _NOT_IMAGES
            ]
            if not found:
                raise InputError(f"the class {child} has no images")
            files += [(file, self.classes.index(child.name)) for file in found]
        if not files:
            raise InputError(f"{folder} has no class folders")
        return files

    def _load(self, files: list[tuple[Path, int]]) -> Images:
        side = self._side
        if len(files) * side * side * 3 > MAX_BYTES:
            raise InputError(
                f"{len(files):,} images at {side} px take over {MAX_BYTES // 2**30} GB; "
                "use fewer, or a lower resolution"
            )
        pixels = np.empty((len(files), side, side, 3), np.uint8)

        def read(start: int) -> None:
            for at in range(start, min(start + 256, len(files))):
                image = _open(files[at][0])
                is_right = image.size == (side, side)
                pixels[at] = np.asarray(image if is_right else ImageOps.fit(image, (side, side)))

        with ThreadPoolExecutor(
            1 if side <= 64 else None
        ) as pool:  # small ones only fight for the GIL
            list(pool.map(read, range(0, len(files), 256)))
        return Images(torch.from_numpy(pixels), torch.tensor([label for _, label in files]))


def _visible(folder: Path, pattern: str = "*") -> list[Path]:
    return sorted(
        child for child in folder.glob(pattern) if not child.name.startswith((".", "__MACOSX"))
    )


def _open(file: Path) -> Image.Image:
    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file}: {error}") from None
