"""What llama.cpp's converter does to the families whose files differ most from their checkpoints."""

from collections.abc import Callable
from typing import NamedTuple


class Layout(NamedTuple):
    architecture: str
    # From a config to the keys beyond the common ones. None removes one.
    keys: Callable = lambda config: {}
    # From a config, and a tensor's name and values, to what is stored in its place, by names that `gguf` maps.
    tensors: Callable = lambda config, name, values: {name: values}


def gpt_oss_tensors(config, name, values):
    if ".experts." not in name:
        return {name.replace("sinks", "sinks.weight"): values}
    name, values = (name.replace("_bias", ".bias"), values) if "_bias" in name else (f"{name}.weight", values.mT)
    if "gate_up" not in name:
        return {name: values}
    return {name.replace("gate_up", part): values[:, first::2] for first, part in enumerate(["gate", "up"])}


LAYOUTS = {
    "gpt_oss": Layout("gpt-oss", lambda config: {"rope.scaling.yarn_truncate": None}, gpt_oss_tensors),
}
