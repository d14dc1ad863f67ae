import shutil

import numpy as np
import pytest
import torch

from latency_tables import get_space
from latency_tables.errors import InputError
from pfnas_client.search.accuracy import SourceOptions, open_accuracy
from pfnas_client.training import loop, run
from pfnas_client.training.checkpoints import read_checkpoint
from pfnas_client.training.images import ImageFolder
from pfnas_client.training.supernet import Supernet
from tests.support import ofa_package

SPACE = get_space("cnas-small")
BRIEF = run.Schedule(epochs=6, batch=16)
PROVIDERS = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
    ),
]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_supernet_learns_resumes_and_scores_its_subnets(images, tmp_path, provider):
    shares = []

    def interrupt(share, note):
        if share > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.train(SPACE, images, tmp_path / "s", None, BRIEF, provider, interrupt)
    result = run.train(
        SPACE, images, tmp_path / "s", None, BRIEF, provider, lambda share, _: shares.append(share)
    )
    assert shares[0] > 0.5 and result["scored_on"] == "held-out"
    assert min(result["smallest_accuracy"], result["largest_accuracy"]) > 80

    source = open_accuracy(f"supernet:{tmp_path / 's'}", SPACE, SourceOptions(provider=provider))
    assert source(SPACE.sample_encoded(3, 0)).min() > 80
    inherited = run.Schedule(epochs=0, start_from=str(tmp_path / "s"))
    assert (
        run.train(SPACE, images, tmp_path / "n", SPACE.sample(1, 0)[0], inherited, provider)[
            "accuracy"
        ]
        > 80
    )
    with pytest.raises(InputError, match="another run's checkpoint"):
        run.train(SPACE, images, tmp_path / "s", SPACE.smallest(), BRIEF)
    with pytest.raises(InputError, match="no supernet of cnas-resnet"):
        open_accuracy(f"supernet:{tmp_path / 's'}", get_space("cnas-resnet"))


def test_shrinking_frees_kernels_then_depths_then_widths(space):
    def varied(done):
        archs = [
            loop.shrunk(space, done, np.random.default_rng(seed)).to_dict() for seed in range(20)
        ]
        return {
            f
            for f, top in (("ks", 7), ("d", 4), ("e", 6))
            if any(arch[f][0] != top for arch in archs)
        }

    assert [varied(done) for done in (0.1, 0.25, 0.4, 0.6)] == [
        set(),
        {"ks"},
        {"ks", "d"},
        {"ks", "d", "e"},
    ]


@pytest.mark.parametrize("name", ["fbnet-cifar100", "ofa-resnet50", "cnas-tinyml"])
def test_any_space_shares_its_weights(name):
    space = get_space(name).at([32])
    net = Supernet(space).to(torch.device("cpu"))
    for arch in [space.smallest(), *space.sample(2, seed=0)]:
        net(arch, torch.randn(2, 3, 32, 32)).square().sum().backward()
    assert net.tensors["stem.conv.weight"].grad.abs().sum() > 0


@pytest.mark.parametrize("name", ["ofa-mbv3-w1.2", "ofa-proxyless-w1.3", "ofa-resnet50"])
@torch.no_grad()
def test_ofas_checkpoint_gives_ofas_subnets(name, tmp_path):
    torch.manual_seed(0)
    theirs, space = ofa_package.supernet(name), get_space(name).at([64])
    for key, tensor in theirs.state_dict().items():
        if key.endswith(("_matrix", "bias", "running_mean")):
            tensor += 0.05 * torch.randn_like(tensor)
    torch.save({"state_dict": theirs.state_dict()}, tmp_path / "ofa.pth")
    ours, x = read_checkpoint(tmp_path / "ofa.pth", space)[0], torch.randn(2, 3, 64, 64)
    for arch in space.sample(2, seed=1):
        expected = ofa_package.subnet(theirs, arch)(x)
        torch.testing.assert_close(
            ours.subnet(arch)(x), expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item()
        )
    with pytest.raises(InputError, match="neither latlab's checkpoint nor OFA's"):
        read_checkpoint(tmp_path / "ofa.pth", get_space("ofa-mbv3-w1.0"))


def test_an_unreadable_image_or_an_empty_class_is_named(images, tmp_path):
    folder = shutil.copytree(images / "train", tmp_path / "images")
    (folder / "red/.DS_Store").write_text("x")
    (folder / "red/Thumbs.db").write_text("x")
    assert ImageFolder(folder, 32).classes == ["blue", "green", "red"]
    (folder / "red/broken.jpg").write_text("x")
    with pytest.raises(InputError, match="broken.jpg"):
        ImageFolder(folder, 32)
    (folder / "violet").mkdir()
    with pytest.raises(InputError, match="violet has no images"):
        ImageFolder(folder, 32)
    with pytest.raises(InputError, match=r"\+classes=3"):
        open_accuracy(f"train:{images}", get_space("cnas-small+classes=2"))
