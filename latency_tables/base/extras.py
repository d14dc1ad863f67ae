"""Says which extra to install, in the place of an ImportError."""

from importlib.util import find_spec

from latency_tables.errors import InputError

# extra: the module that shows it is there, and the packages that it brings
_EXTRAS = {
    "tflite": ("ai_edge_litert", "ai-edge-litert flatbuffers"),
    "torch": ("torch", "torch nvidia-ml-py pillow"),
    "ray": ("ray", "ray"),
    "postgres": ("psycopg", "'psycopg[binary]'"),
}


def missing(extra: str, who: str) -> InputError:
    # By package, which works however latlab itself was installed.
    return InputError(f"{who} needs latlab's {extra!r} extra: pip install {_EXTRAS[extra][1]}")


def require(extra: str, who: str) -> None:
    if find_spec(_EXTRAS[extra][0]) is None:
        raise missing(extra, who)
