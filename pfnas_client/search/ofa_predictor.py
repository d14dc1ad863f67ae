"""Once-for-All's published accuracy predictor. Its scores are not ImageNet top-1."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import httpx
import numpy as np
import torch
from torch.nn.functional import linear

from latency_tables.base.arrays import Floats
from latency_tables.base.outputs import FileKind, make_folder, write_file
from latency_tables.errors import InputError, listing
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.home import home
from pfnas_client.results_folder import file_sha256
from pfnas_client.search.features import one_hot

URL = "https://raw.githubusercontent.com/han-cai/files/master/ofa/acc_predictor.pth"
SHA256 = "48685122a3540636b06699af66cd816456b25f29b69563e2fda9bed4018eeba0"

_VALID_RESOLUTIONS = range(160, 225)
_LINEAR_LAYERS = (0, 2, 4, 6)  # These are positions in the published `nn.Sequential`.
# Its input is one-hot: three kernels and three expansions for each of 20 blocks, and then one
# of eight bands of resolution.
_OPTIONS, _BLOCK_INPUTS = 3, 120
_BANDS, _FIRST_BAND_PX, _BAND_PX = 8, 112, 16

# The copy in latlab's own home is a cache, so a damaged one is simply replaced.
_CACHED_DOWNLOAD = FileKind("a download", lambda path: True)


class OfaPredictor:
    """Scores MobileNetV3 nets. Without a path, it downloads the published file once."""

    def __init__(self, space: Space, path: Path | None) -> None:
        if not space.name.startswith("ofa-mbv3"):
            raise InputError(f"OFA's predictor knows MobileNetV3 only, not {space.name}")
        _require_valid(space.resolutions)
        self._space = space
        self.path = path or _downloaded()
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            self._layers = [(state[f"{at}.weight"], state[f"{at}.bias"]) for at in _LINEAR_LAYERS]
            self(space.sample_encoded(1, 0))
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        except Exception:  # torch has many ways to refuse a file.
            raise InputError(f"{self.path} is not OFA's acc_predictor.pth") from None

    def __call__(self, nets: Encoded) -> Floats:
        resolutions = nets[:, -1]
        _require_valid(np.unique(resolutions).tolist())
        first = _OPTIONS * self._space.choices.fields["ks"][0]
        blocks = one_hot(self._space, nets)[:, first : first + _BLOCK_INPUTS]
        bands = np.eye(_BANDS, dtype=np.float32)[(resolutions - _FIRST_BAND_PX) // _BAND_PX]
        hidden = torch.from_numpy(np.hstack([blocks, bands]))
        for weight, bias in self._layers[:-1]:
            hidden = linear(hidden, weight, bias).relu_()
        fractions = linear(hidden, *self._layers[-1]).double()[:, 0]
        return np.asarray(100 * fractions.numpy())


def _require_valid(resolutions: Iterable[int]) -> None:
    outside = [pixels for pixels in resolutions if pixels not in _VALID_RESOLUTIONS]
    if outside:
        raise InputError(
            f"OFA's predictor is valid from 160 to 224 px, not at {listing(outside)}; "
            "narrow the search with --resolutions"
        )


def _downloaded() -> Path:
    """Returns the path of the published file, which it fetches unless a sound copy is there."""
    path = home() / "acc_predictor.pth"
    if file_sha256(path) == SHA256:
        return path
    try:
        content = httpx.get(URL, follow_redirects=True, timeout=30).raise_for_status().content
    except httpx.HTTPError as error:
        raise InputError(f"cannot download {URL} ({error}); fetch it and pass ofa:PATH") from None
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise InputError(f"{URL} is no longer the published file: its hash differs")
    make_folder(path.parent)
    write_file(path, content, _CACHED_DOWNLOAD)
    return path
