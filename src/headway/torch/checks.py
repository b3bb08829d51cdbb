"""Checks of a function's arguments, so that a mistake is named in the caller's own terms."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from headway.native.dimensions import sizes_by_name

FLOATS = (torch.float32, torch.bfloat16)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_tensors(op: str, **arguments: tuple[Tensor, str]) -> dict[str, int]:
    """Check each tensor's device and dimension names, and return the size of each name."""
    for argument, (tensor, _) in arguments.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {argument} must be a tensor, not {type(tensor).__name__}.")
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise ValueError(
                f"{op}: {argument} must be dense and on the CPU, but is {tensor.layout} on {tensor.device}."
            )
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{op} has no forward-mode derivative.")
    return sizes_by_name(op, **{name: (each.shape, pattern) for name, (each, pattern) in arguments.items()})


def check_floats(op: str, **tensors: Tensor) -> None:
    """The tensors must have one type, of those that the kernels take."""
    types = [tensor.dtype for tensor in tensors.values()]
    if any(each not in FLOATS or each != types[0] for each in types):
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"{op}: {', '.join(tensors)} must be all float32 or all bfloat16, but {found}.")


def check_integers(op: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in _INTEGERS:
            raise TypeError(f"{op}: {name} must hold integers, not {tensor.dtype}.")


def check_constants(op: str, **tensors: Tensor | float | None) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{op}: {name} gets no gradient, but requires one. Detach it.")


def check_positive(op: str, **options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise ValueError(f"{op}: {name} must be positive, not {value}.")
