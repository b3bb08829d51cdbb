"""A kind of device in figures: from its maker's data sheet, or from a user's TOML file."""

import difflib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError

from headway.config.loading import read_toml
from headway.config.section import Section
from headway.errors import InputError

GIB = 2**30
Figure = Annotated[float, Field(ge=1e-6, le=1e9)]


class Hardware(Section):
    """Figures are for one device. Rates are dense peaks, and bandwidths are in GB/s, in one direction."""

    name: str
    platform: Literal["gpu", "tpu", "cpu"] = "gpu"
    memory_gib: Figure
    usable_share: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Of the memory. The rest is the driver's and the collectives', or lost between buffers."""
    tflops: Figure
    """In bfloat16."""
    float32_tflops: Figure | None = None
    fp8_tflops: Figure | None = None
    int8_tflops: Figure | None = None
    memory_bandwidth: Figure
    linked_devices: PositiveInt = 8
    """How many share the fast links: a node, or a TPU slice."""
    link_bandwidth: Figure
    torus_dimensions: PositiveInt = 1
    """The directions among which a torus divides `link_bandwidth`. A switch has one."""
    network_bandwidth: Figure
    host_bandwidth: Figure = 32
    latency_us: NonNegativeFloat = 2
    """Of each hop of a collective."""
    price: NonNegativeFloat | None = None
    """Of a device for an hour."""

    @property
    def memory(self) -> int:
        """Bytes that a step may use."""
        return int(self.memory_gib * self.usable_share * GIB)

    def flops(self, compute: str) -> float:
        """A type that has no rate of its own runs at bfloat16's."""
        return 1e12 * (getattr(self, f"{compute}_tflops", None) or self.tflops)


_COLUMNS = (
    *("platform", "memory_gib", "tflops", "float32_tflops", "fp8_tflops", "int8_tflops", "memory_bandwidth"),
    *("linked_devices", "link_bandwidth", "torus_dimensions", "network_bandwidth", "host_bandwidth"),
)
# The GPUs are the SXM boards, eight to a node with a network card each. A TPU makes an exact float32 product
# from six in bfloat16.
_SHEETS = {
    "a100": ("gpu", 80, 312, 19.5, None, 624, 2039, 8, 300, 1, 25, 32),
    "a100-40gb": ("gpu", 40, 312, 19.5, None, 624, 1555, 8, 300, 1, 25, 32),
    "h100": ("gpu", 80, 989, 67, 1979, 1979, 3350, 8, 450, 1, 50, 64),
    "h200": ("gpu", 141, 989, 67, 1979, 1979, 4800, 8, 450, 1, 50, 64),
    "b200": ("gpu", 180, 2250, 75, 4500, 4500, 8000, 8, 900, 1, 50, 64),
    "v5e": ("tpu", 16, 197, 197 / 6, None, 393, 819, 256, 200, 2, 3.125, 16),
    "v5p": ("tpu", 95, 459, 459 / 6, None, 918, 2765, 6144, 600, 3, 6.25, 16),
    "v6e": ("tpu", 32, 918, 918 / 6, None, 1836, 1600, 256, 400, 2, 12.5, 32),
}
NAMES = tuple(_SHEETS)
THIS_MACHINE = ("local", "cpu", "thismachine", "this", "here")


def data_sheet(name: str) -> Hardware:
    """`name` may be spelt as people do: "H100", "tpu-v5e", "NVIDIA A100 80GB"."""
    plain = re.sub(r"^(nvidia|tpu)|(sxm\d?)?(80gb)?$", "", plain_name(name))
    for known, figures in _SHEETS.items():
        if plain == plain_name(known):
            return Hardware.model_validate({"name": known, **dict(zip(_COLUMNS, figures, strict=True))})
    raise InputError(
        f'the hardware "{name}" is unknown. Use {", ".join(NAMES)}, local for this machine, '
        "or a TOML file of its figures."
    )


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def read_hardware(file: Path) -> Hardware:
    """The file's figures, over those of the data sheet that its `like` names."""
    given = read_toml(file)
    try:
        like = data_sheet(str(given.pop("like"))).model_dump() if "like" in given else {}
        return Hardware.model_validate(like | {"name": file.stem} | given)
    except InputError:
        raise InputError(f"{file}: like must name one of {', '.join(NAMES)}.") from None
    except ValidationError as error:
        raise InputError("\n".join(f"{file}: {_explain(fault)}" for fault in error.errors())) from None


def _explain(fault: Any) -> str:
    key = str(fault["loc"][0])
    if fault["type"] == "missing":
        return f'{key} is missing. Give it, or start from a data sheet with like = "h100".'
    if fault["type"] == "extra_forbidden" and isinstance(fault["input"], dict):
        return f"a hardware file has no sections. Remove the line [{key}]."
    if fault["type"] == "extra_forbidden":
        (nearest,) = difflib.get_close_matches(key.lower(), [*Hardware.model_fields, "like"], 1, 0)
        return f"the key {key} is unknown. The nearest known one is {nearest}."
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key} = {json.dumps(fault['input'], default=str)} cannot be used: {reason}."
