"""Exports the models that kernel tables are tested on. It needs timm, torchvision and transformers.

    python -m benchmarks.zoo FOLDER [--seed 1] [--each 12]

Weights are untrained, so nothing is downloaded. The seed picks each variant's input size.
"""

import argparse
import contextlib
import functools
import io
import warnings
from pathlib import Path

import numpy as np
import torch

# torchvision's compiled ops load only beside the CUDA build of torch, and no classifier uses them.
try:
    import torchvision
except RuntimeError:
    for op in ("nms", "qnms"):
        torch.library.define(f"torchvision::{op}", "(Tensor a, Tensor b, float c) -> Tensor")
    import torchvision

import timm
import transformers

# "tv:" is torchvision's; the rest are timm's. "/8" and "/16" dilate down to that output stride.
FAMILIES = {
    "resnet": "tv:resnet18 tv:resnet34 tv:resnet50 resnet26d resnet10t resnet14t seresnet18",
    "dilated resnet": "resnet18/8 resnet18/16 resnet26/16 resnet34/16 resnet14t/8",
    "resnext": "tv:resnext50_32x4d resnext26ts seresnext26d_32x4d",
    "regnet": "regnetx_002 regnetx_004 regnetx_008 regnety_002 regnety_006 tv:regnet_y_800mf",
    "mobilenet v1, v2": "mobilenetv1_100 mobilenetv2_050 tv:mobilenet_v2 mobilenetv2_140",
    "mobilenet v3, v4": "tv:mobilenet_v3_small tv:mobilenet_v3_large mobilenetv3_small_075 "
    "mobilenetv4_conv_small mobilenetv4_conv_medium lcnet_100",
    "mnasnet, fbnet": "tv:mnasnet0_5 tv:mnasnet1_0 semnasnet_100 fbnetc_100 spnasnet_100",
    "efficientnet": "tv:efficientnet_b0 efficientnet_b1 efficientnet_lite0 tf_efficientnet_b0 "
    "efficientnet_es tf_efficientnetv2_b0",
    "densenet": "tv:densenet121 densenet169",
    "squeezenet": "tv:squeezenet1_0 tv:squeezenet1_1",
    "shufflenet": "tv:shufflenet_v2_x0_5 tv:shufflenet_v2_x1_0 tv:shufflenet_v2_x1_5 "
    "tv:shufflenet_v2_x2_0",
    "inception": "tv:googlenet inception_v3",
    "vgg, repvgg": "tv:vgg11 repvgg_a0 repvgg_a1",
    "ghostnet": "ghostnet_050 ghostnet_100 ghostnet_130",
    "convnext": "convnext_atto convnext_femto convnext_pico tv:convnext_tiny",
    "dla, vovnet": "dla34 dla46_c dla46x_c ese_vovnet19b_dw ese_vovnet19b_slim",
    "darknet": "darknet17 cs3darknet_s cs3darknet_m cspresnet50",
    "res2net, hrnet": "res2net50_26w_4s res2net50_48w_2s hrnet_w18_small",
}
_SIDES = (96, 128, 160, 192, 224, 256)
_OBLONGS = [
    (height, width)
    for height in _SIDES
    for width in _SIDES
    if height != width and max(height / width, width / height) <= 2
]


def image_model(name: str) -> torch.nn.Module:
    """Returns the untrained model that a name in FAMILIES stands for."""
    if name.startswith("tv:"):
        options = {"aux_logits": False, "init_weights": False} if "googlenet" in name else {}
        model = torchvision.models.get_model(name.removeprefix("tv:"), **options)
        return model.features if "vgg" in name else model  # VGG's head exports at one size only.
    name, _, stride = name.partition("/")
    options = {"output_stride": int(stride)} if stride else {}
    return timm.create_model(name, **options)


class Encoder(torch.nn.Module):
    """A BERT that takes its inputs by position and returns one tensor, as the exporters need."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        config = transformers.BertConfig(
            num_hidden_layers=layers,
            num_attention_heads=width // 64,
            hidden_size=width,
            intermediate_size=4 * width,
        )
        self.bert = transformers.BertModel(config)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids=ids, attention_mask=mask).pooler_output


def export(model: torch.nn.Module, inputs: tuple, path: Path, dynamo: bool) -> None:
    """Writes one ONNX file, with torch's default exporter (dynamo) or with its legacy one."""
    options = {"external_data": False} if dynamo else {"opset_version": 17}
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model.eval(), inputs, path, dynamo=dynamo, **options)


def export_family(folder: Path, names: list[str], count: int, rng: np.random.Generator) -> None:
    """Exports a family's models in turn, each at a size of its own. Existing files are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    names, model_of = rng.permutation(names).tolist(), functools.cache(image_model)
    oblongs, squares = rng.permutation(_OBLONGS).tolist(), rng.permutation(_SIDES).tolist()
    for number in range(count):
        name = names[number % len(names)]
        if rng.random() < 0.5 or not squares:
            height, width = oblongs.pop()
        else:
            height = width = squares.pop()
        dynamo = number == 0  # That exporter is several times slower, so it writes only one.
        stem = f"{name.replace(':', '-').replace('/', '-os')}@{height}x{width}"
        path = folder / (f"{stem}-dynamo.onnx" if dynamo else f"{stem}.onnx")
        if not path.exists():
            export(model_of(name), (torch.rand(1, 3, height, width),), path, dynamo)


def export_transformers(folder: Path) -> None:
    """Exports pairs of transformers: a small one for --cover, and a larger one to test on."""
    folder.mkdir(exist_ok=True)
    for exporter in ("legacy", "dynamo"):
        dynamo = exporter == "dynamo"
        for use, name in (("cover", "vit_tiny_patch16_224"), ("test", "vit_small_patch16_224")):
            path = folder / f"vit-{exporter}-{use}.onnx"
            export(image_model(name), (torch.rand(1, 3, 224, 224),), path, dynamo)
        for use, layers, width, tokens in (("cover", 2, 128, 64), ("test", 4, 512, 128)):
            inputs = tuple(torch.ones(1, tokens, dtype=torch.long) for _ in range(2))
            export(Encoder(layers, width), inputs, folder / f"bert-{exporter}-{use}.onnx", dynamo)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--each", type=int, default=12, help="variants of each family")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(given.seed)
    for family, names in FAMILIES.items():
        export_family(given.folder / family, names.split(), given.each, rng)
        print(family, flush=True)
    export_transformers(given.folder / "transformers")


if __name__ == "__main__":
    main()
