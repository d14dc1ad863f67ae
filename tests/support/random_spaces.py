"""A hypothesis strategy for small spaces, described as users describe them."""

from hypothesis import strategies as st

# A choice's options are either the parameter's own values, or labels such as these.
LABELS = (
    ["small", "medium", "large"],
    [0, 1, 2],
    [0.25, 0.5, 1.0],
    [False, True, "auto"],
    ["no", "on", "nan"],
    [-1, 1e-05, "v1.5-b"],
)
OWN_BLOCKS = {
    "residual": [
        {"op": "conv", "out": "$in", "kernel": "$kernel", "act": "relu"},
        {"op": "add", "with": "input"},
    ],
    "dense": [
        {"op": "conv", "out": "$growth", "kernel": 3, "act": "relu"},
        {"op": "concat", "with": "input"},
    ],
}
PARAMETERS = {
    "conv": {"out": [8, 16, 24], "kernel": [1, 3, 5], "stride": [1, 2], "act": ["relu", "gelu"]},
    "mbconv": {"out": [8, 16], "kernel": [3, 5], "expand": [1, 2.5], "se": [False, True]},
    "residual": {"kernel": [1, 3, 5]},
    "dense": {"growth": [4, 8]},
}
VARIANTS = [
    {"block": "skip", "out": 8},
    {"block": "conv", "out": 8, "kernel": 3, "stride": 2},
    {"block": "residual", "kernel": 3},
]


@st.composite
def space_descriptions(draw):
    """Draws a dict that `get_space` accepts. It may have as few as one net."""
    choices = {}

    def choose(name, values, labelled=False, fewest=1):
        """Adds a choice among some of the values, and returns a reference to it."""
        count = draw(st.integers(fewest, len(values)))
        values = values[-count:]
        reference = {"choice": f"{name}{len(choices)}"}
        if labelled or draw(st.booleans()):
            choices[reference["choice"]] = draw(st.sampled_from(LABELS))[:count]
            reference["values"] = values
        else:
            choices[reference["choice"]] = values
        if draw(st.booleans()):
            reference["index"] = 0
        return reference

    layers = [{"name": "stem", "block": "conv", "out": 8, "kernel": choose("kernel", [1, 3, 5])}]
    for _ in range(draw(st.integers(0, 3))):
        block = draw(st.sampled_from([*PARAMETERS, "variant"]))
        if block == "variant":
            layer = {"variant": choose("op", VARIANTS, labelled=True)}
        else:
            layer = {"block": block}
            for name, values in PARAMETERS[block].items():
                is_chosen = draw(st.booleans())
                layer[name] = choose(name, values) if is_chosen else draw(st.sampled_from(values))
        if draw(st.booleans()):
            layer["depth"] = choose("depth", [0, 1, 2], fewest=2)
        else:
            layer["repeat"] = draw(st.integers(1, 2))
        layers.append(layer)
    if draw(st.booleans()):
        layers.append({"block": "classifier", "classes": 3})

    resolutions = draw(st.sampled_from([[16], [16, 24], [12, 20, 32]]))
    description = {"name": "random", "resolutions": resolutions}
    if draw(st.booleans()):
        description["standard_resolution"] = resolutions[-1]
    return description | {"choices": choices, "blocks": OWN_BLOCKS, "layers": layers}
