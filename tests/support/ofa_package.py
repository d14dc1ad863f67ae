"""The `ofa` package, as the reference to compare against."""

import functools
import sys
import warnings
from importlib import import_module
from unittest import mock

import yaml


def ofa(module):
    """It imports packages that it does not declare, and that nothing here calls."""
    absent = ["gdown", "torchvision", "torchvision.transforms", "torchvision.datasets"]
    absent += ["torchvision.transforms.functional"]
    for name in absent:
        sys.modules.setdefault(name, _stub())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return import_module(f"ofa.{module}")


def _stub():
    stub = mock.MagicMock()
    stub.RandomResizedCrop = stub.transforms.RandomResizedCrop = object
    return stub


def old_yaml():
    """Its readers call `yaml.load` with no loader."""
    return mock.patch("yaml.load", functools.partial(yaml.load, Loader=yaml.CSafeLoader))


def tutorial_reader(folder, resolutions):
    module = ofa("tutorial.latency_table")
    reader = module.LatencyTable(resolutions=())
    with old_yaml():
        for r in resolutions:
            reader.latency_tables[r] = module.LatencyEstimator(
                url=f"{folder}/{r}_lookup_table.yaml"
            )
    return reader


def supernet(space_name):
    networks = ofa("imagenet_classification.elastic_nn.networks")
    if space_name == "ofa-resnet50":
        return networks.OFAResNets(
            depth_list=[0, 1, 2],
            expand_ratio_list=[0.2, 0.25, 0.35],
            width_mult_list=[0.65, 0.8, 1.0],
        )
    kind = networks.OFAMobileNetV3 if "mbv3" in space_name else networks.OFAProxylessNASNets
    width = float(space_name[-3:])
    return kind(
        width_mult=width, ks_list=[3, 5, 7], expand_ratio_list=[3, 4, 6], depth_list=[2, 3, 4]
    )


def subnet(net, arch):
    choices = arch.to_dict()
    del choices["r"]
    net.set_active_subnet(**choices)
    return net.get_active_subnet().eval()
