import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from latency_tables import get_space
from latency_tables.errors import InputError
from latency_tables.lowering.model_file import TRAINED_MODEL
from pfnas_client.search.sources import SourceOptions, open_accuracy
from pfnas_client.training import loop, run
from pfnas_client.training.checkpoints import read_checkpoint
from pfnas_client.training.images import ImageFolder
from pfnas_client.training.supernet import Supernet
from pfnas_client.training.threads import ThreadGovernor, torch_threads
from tests.support import ofa_package
from tests.support.processes import latlab, latlab_json
from tests.support.searches import TINY_SPACE, contents, unpack_first_release, write_images

BRIEF = run.Schedule(epochs=6, batch=16)
PROVIDERS = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
    ),
]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_supernet_learns_resumes_and_scores_its_subnets(images, tmp_path, provider):
    (tmp_path / "tiny.yaml").write_text(TINY_SPACE)
    tiny, shares = get_space(tmp_path / "tiny.yaml"), []

    def interrupt(share, note):
        if share > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.train(tiny, images, tmp_path / "s", None, BRIEF, provider, interrupt)
    result = run.train(
        tiny, images, tmp_path / "s", None, BRIEF, provider, lambda share, _: shares.append(share)
    )
    assert shares[0] > 0.5 and result["scored_on"] == "held-out"
    assert min(result["smallest_accuracy"], result["largest_accuracy"]) > 80

    source = open_accuracy(f"supernet:{tmp_path / 's'}", tiny, SourceOptions(provider=provider))
    assert source(tiny.sample_encoded(3, 0)).min() > 80
    inherited = run.Schedule(epochs=0, start_from=str(tmp_path / "s"))
    assert (
        run.train(tiny, images, tmp_path / "n", tiny.sample(1, 0)[0], inherited, provider)[
            "accuracy"
        ]
        > 80
    )
    with pytest.raises(InputError, match="another run's checkpoint"):
        run.train(tiny, images, tmp_path / "s", tiny.smallest(), BRIEF)
    with pytest.raises(InputError, match="no supernet of cnas-resnet"):
        open_accuracy(f"supernet:{tmp_path / 's'}", get_space("cnas-resnet"))


def test_shrinking_frees_kernels_then_depths_then_widths(space):
    def varied(done):
        archs = [
            loop.draw_subnet(space, done, np.random.default_rng(seed)).to_dict()
            for seed in range(20)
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


@pytest.mark.parametrize(
    "name", ["fbnet-cifar100", "cnas-tinyml", pytest.param("ofa-resnet50", marks=pytest.mark.slow)]
)
def test_any_space_shares_its_weights(name):
    space = get_space(name).at([32])
    net = Supernet(space).to(torch.device("cpu"))
    for arch in [space.smallest(), *space.sample(2, seed=0)]:
        net(arch, torch.randn(2, 3, 32, 32)).square().sum().backward()
    assert net.tensors["stem.conv.weight"].grad.abs().sum() > 0


@pytest.mark.parametrize(
    "name",
    ["ofa-mbv3-w1.2", "ofa-proxyless-w1.3", pytest.param("ofa-resnet50", marks=pytest.mark.slow)],
)
@torch.no_grad()
def test_ofas_checkpoint_gives_ofas_subnets(name, tmp_path):
    torch.manual_seed(0)
    theirs, space = ofa_package.supernet(name), get_space(name).at([64])
    for key, tensor in theirs.state_dict().items():
        if key.endswith(("_matrix", "bias", "running_mean")):
            tensor += 0.05 * torch.randn_like(tensor)
    torch.save({"state_dict": theirs.state_dict()}, tmp_path / "ofa.pth")
    ours, x = read_checkpoint(tmp_path / "ofa.pth", space).net, torch.randn(2, 3, 64, 64)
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


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Works in a folder with a tiny space and some images."""
    monkeypatch.chdir(tmp_path)
    Path("tiny.yaml").write_text(TINY_SPACE)
    write_images("images")


def train(more="", status=0):
    words = f"train tiny.yaml --data images --batch 8 {more}".split()
    return latlab(*words, *([] if "--epochs" in more else ["--epochs", 1]), status=status)


@pytest.mark.parametrize("name", ["checkpoint.pt", "result.json", "net.onnx", "net.tflite"])
def test_a_users_own_file_is_replaced_only_by_force(project, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert name in train("--arch 1:3@8 -o out", status=2).stderr
    assert contents("out") == {name: b"mine"}
    train("--arch 1:3@8 -o out --force")
    train("--arch 1:3@8 -o out")
    assert TRAINED_MODEL.recognises(Path("out/net.onnx"))


def test_the_checkpoint_to_start_from_is_never_replaced(project):
    train("-o out")
    before = contents("out")
    assert "the input" in train("-o out --from out --force", status=2).stderr
    assert contents("out") == before


def test_a_forced_run_leaves_no_model_of_the_earlier_one(project):
    train("-o out --arch 1:3@8")
    train("-o out --force")
    assert set(contents("out")) == {"checkpoint.pt", "result.json"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: write_images("images", seed=1), "other images"),
        (lambda: train("-o start --seed 1 --force"), "other weights"),
        (lambda: Path("tiny.yaml").write_text(TINY_SPACE.replace("relu", "gelu")), "version"),
    ],
)
def test_a_run_does_not_resume_once_its_inputs_have_changed(project, change, message):
    train("-o start")
    train("-o out --from start")
    train("-o out --from start")
    before = contents("out")
    change()
    assert message in train("-o out --from start", status=2).stderr
    assert contents("out") == before


def test_a_run_resumes_after_its_images_have_moved(project):
    train("-o out")
    Path("images").rename("moved")
    latlab(*["train", "tiny.yaml", "--data", "moved", "--batch", 8, "--epochs", 1, "-o", "out"])


def test_the_first_releases_checkpoint_resumes(project):
    shutil.rmtree("images")
    unpack_first_release()
    command = ["train", "own.yaml", "--data", "images", "-o", "supernet", "--batch", 8, "--epochs"]
    assert "epochs 12" in latlab(*command, 13, status=2).stderr
    for _ in range(2):
        result = latlab_json(*command, 12)
        assert (result["epochs"], result["seconds"], result["largest_accuracy"]) == (12, 0.3, 100)


def test_the_first_releases_models_are_known_without_a_stamp(project):
    train("-o out --arch 1:3@8")
    saved = torch.load("out/checkpoint.pt")
    record = saved.pop("run")
    older = {name: record[name] for name in ("data", "classes", "step", "spent_s")}
    torch.save(saved | older | {"version": 1, "run": record["schedule"]}, "out/checkpoint.pt")
    for path in Path("out").glob("net.*"):
        stamped = path.read_bytes()
        path.write_bytes(stamped[: stamped.rindex(b"Written by latlab") - 2])
    shutil.copytree("out", "edited")
    train("-o out --arch 1:3@8")
    Path("edited/net.onnx").write_bytes(b"quantised by hand")
    assert "net.onnx" in train("-o edited --arch 1:3@8", status=2).stderr


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("modules.py", "torch modules"),
        ("grey.yaml", "its input is 1x8x8"),
        ("headless.yaml", "its output is 8x8x8"),
    ],
)
def test_a_space_that_cannot_be_trained_is_refused_before_any_image(project, name, reason):
    Path("modules.py").write_text(
        "from torch import nn\n"
        "def dense(shape, width): return nn.Linear(shape[-1], width)\n"
        "SPACE = {'input': [4, 8], 'choices': {'width': [8, 16]},\n"
        "         'layers': [{'block': dense, 'width': {'choice': 'width'}}]}\n"
    )
    Path("grey.yaml").write_text("channels: 1\n" + TINY_SPACE)
    Path("headless.yaml").write_text(TINY_SPACE.rpartition("  - {name: classifier")[0])
    assert reason in latlab("train", name, "--data", "nowhere", status=2).stderr
    for source in ("train:no/where", "supernet:no/where"):
        with pytest.raises(InputError, match=reason):
            open_accuracy(source, get_space(name))


def test_options_that_would_be_ignored_are_refused(project):
    assert "not both" in train("--epochs 1 --minutes 1", status=2).stderr
    assert "--resolutions" in train("--arch 1:3@8 --resolutions 16", status=2).stderr


def test_a_search_trains_its_nets_on_one_thread(project, monkeypatch):
    counts, forward = set(), Supernet.__call__

    def counting(net, arch, inputs):
        counts.add(torch.get_num_threads())
        return forward(net, arch, inputs)

    monkeypatch.setattr(Supernet, "__call__", counting)
    space = get_space("tiny.yaml")
    with torch_threads(2):
        open_accuracy("train:images", space, SourceOptions(train_steps=5))(space.sample_encoded(1))
        assert counts == {1} and torch.get_num_threads() == 2


@pytest.mark.parametrize(("on_all_threads_s", "most_s"), [(0.01, 22), (0.9, 1.1 * 80)])
def test_training_uses_all_threads_only_while_they_are_quicker(on_all_threads_s, most_s):
    governor, total_s = ThreadGovernor(most=8), 0
    for _ in range(2000):
        seconds = 0.04 if governor.threads == 1 else on_all_threads_s
        governor.record(seconds)
        total_s += seconds
    assert total_s < most_s
