"""Commands about spaces and their archs. None needs a device or a table."""

from typing import Annotated

import typer

from latency_tables.errors import InputError
from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import open_server, open_space


def spaces(as_json: o.AsJson = False, server: o.Server = None) -> None:
    """List the search spaces."""
    from latency_tables.spaces.builtin_spaces import describe_spaces

    if server:
        with open_server(server) as client:
            found = client.spaces()
    else:
        found = describe_spaces()
    out.emit_rows(found, ["name", "resolutions", "description"], as_json)


def sample(
    space: o.SpaceName,
    count: Annotated[
        int, typer.Option("--count", "-n", min=1, max=1_000_000, help="How many.")
    ] = 5,
    seed: Annotated[int | None, typer.Option(min=0, help="For the same archs each time.")] = None,
    resolutions: o.Resolutions = None,
    as_json: o.AsJson = False,
) -> None:
    """Print random archs, one a line."""

    family = open_space(space).at(o.read_resolutions(resolutions))
    texts = family.texts(family.sample_encoded(count, seed))
    out.emit([{"arch": text} for text in texts], as_json, "\n".join(texts))


def count(
    space: o.SpaceName, archs: o.Archs = None, file: o.ArchFile = None, as_json: o.AsJson = False
) -> None:
    """Count parameters, MACs and activations."""
    from latency_tables.network.graph import Counts
    from latency_tables.spaces.counting import count_many

    family = open_space(space)
    nets = o.read_archs(family, archs, file)[0]
    rows = [
        {"arch": text} | dict(zip(Counts._fields, counts, strict=True))
        for text, counts in zip(family.texts(nets), count_many(family, nets).tolist(), strict=True)
    ]
    out.emit_rows(rows, [*Counts._fields, "arch"], as_json)


def model(
    space: o.SpaceName,
    arch: Annotated[str, typer.Argument(help="Text, an OFA dict, or a winner's file.")],
    output: o.Output,
    batch: Annotated[int, typer.Option(min=1, max=4096, help="The batch size.")] = 1,
    precision: Annotated[str, typer.Option(help="fp32, int8 or, for ONNX, fp16.")] = "fp32",
    as_json: o.AsJson = False,
) -> None:
    """Write an arch as .onnx or .tflite, with the untrained weights it is timed with."""
    from latency_tables.base.disk import write_whole
    from latency_tables.lowering.model_file import model_bytes

    if precision not in ("fp32", "fp16", "int8"):
        raise InputError(f"unknown precision {precision!r}; there are fp32, fp16, int8")
    if precision == "fp16" and output.suffix.lower() == ".tflite":
        raise InputError("a TFLite delegate computes in fp16 from the fp32 file; write that one")
    parsed = o.read_arch(open_space(space), arch)
    content = model_bytes(parsed.network(), output.suffix[1:].lower(), batch, precision)
    write_whole(output, content)
    document = {"arch": str(parsed), "path": str(output), "bytes": len(content)}
    out.emit(document, as_json, f"Wrote {output} ({len(content) / 1e6:.1f} MB)")
