"""Why a step did not compile, in terms of the model's layers and weights."""

import traceback
from dataclasses import dataclass
from typing import Any

from headway import models
from headway.layers import Layer
from headway.training.job import Job

LONGEST_MESSAGE = 600


@dataclass(frozen=True)
class Fault:
    platform: str
    message: str
    place: str
    """The file and line of the innermost layer that was running, or else of the error itself."""
    layer: str | None
    parameters: dict[str, dict[str, Any]]
    """That layer's, each with its `shape` and the `layer_shape` in which one device's layer is given it."""


def explain(error: Exception, platform: str, job: Job) -> Fault:
    frames = list(traceback.walk_tb(error.__traceback__))
    in_layers = [(frame, line) for frame, line in frames if isinstance(frame.f_locals.get("self"), Layer)]
    frame, line = (in_layers or frames)[-1]
    layer = frame.f_locals["self"] if in_layers else None
    placed = models.placements(job.model, job.layout.mesh_sizes, job.config.sharding)
    parameters = {}
    for name, param in job.model.params.items():
        stacked = param.layers is not None
        if layer and job.model.name_in_block(name, param) in layer.params():
            parameters[name] = {
                "shape": param.shape[stacked:],
                "layer_shape": placed[name].seen_shape[stacked:],
            }
    message = " ".join(str(error).strip().partition("\n\n")[0].split())[:LONGEST_MESSAGE]
    place = f"{frame.f_code.co_filename}, line {line}"
    return Fault(
        platform, f"{type(error).__name__}: {message}", place, layer and type(layer).__name__, parameters
    )
