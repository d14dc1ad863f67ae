"""Once-for-All's published accuracy predictor. Its scores are not ImageNet top-1."""

import hashlib
from pathlib import Path

import httpx
import numpy as np
import torch

from latency_tables.base.arrays import Floats
from latency_tables.base.disk import write_whole
from latency_tables.base.outputs import make_folder
from latency_tables.errors import InputError, listing
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.home import home
from pfnas_client.search.features import one_hot

URL = "https://raw.githubusercontent.com/han-cai/files/master/ofa/acc_predictor.pth"
SHA256 = "48685122a3540636b06699af66cd816456b25f29b69563e2fda9bed4018eeba0"
_VALID_PIXELS = range(160, 225)
_SLOT_INPUTS = 120


class OfaPredictor:
    def __init__(self, space: Space, path: Path | None) -> None:
        if not space.name.startswith("ofa-mbv3"):
            raise InputError(f"OFA's predictor knows MobileNetV3 only, not {space.name}")
        _require_valid(space.resolutions)
        self._space = space
        path = path or _downloaded()
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            self._layers = [(state[f"{at}.weight"], state[f"{at}.bias"]) for at in (0, 2, 4, 6)]
            self(space.sample_encoded(1, 0))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except Exception:  # torch has many ways to refuse a file
            raise InputError(f"{path} is not OFA's acc_predictor.pth") from None

    def __call__(self, nets: Encoded) -> Floats:
        _require_valid(np.unique(nets[:, -1]).tolist())
        first = 3 * self._space.choices.fields["ks"][0]
        slots = one_hot(self._space, nets)[:, first : first + _SLOT_INPUTS]
        x = torch.from_numpy(np.hstack([slots, np.eye(8, dtype="f4")[(nets[:, -1] - 112) // 16]]))
        for weight, bias in self._layers[:-1]:
            x = torch.nn.functional.linear(x, weight, bias).relu_()
        return np.asarray(
            100 * torch.nn.functional.linear(x, *self._layers[-1]).double()[:, 0].numpy()
        )


def _require_valid(resolutions: tuple[int, ...] | list[int]) -> None:
    if outside := [r for r in resolutions if r not in _VALID_PIXELS]:
        raise InputError(
            f"OFA's predictor is valid from 160 to 224 px, not at {listing(outside)}; "
            "narrow the search with --resolutions"
        )


def _downloaded() -> Path:
    path = home() / "acc_predictor.pth"
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == SHA256:
        return path
    try:
        content = httpx.get(URL, follow_redirects=True, timeout=30).raise_for_status().content
    except httpx.HTTPError as error:
        raise InputError(f"cannot download {URL} ({error}); fetch it and pass ofa:PATH") from None
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise InputError(f"{URL} is no longer the published file: its hash differs")
    make_folder(path.parent)
    write_whole(path, content)
    return path
