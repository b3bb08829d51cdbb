"""Putting the kernels into a transformers model.

Each module keeps its class, parameters and hooks, and gets a `forward` of its own. That checks whether the kernels
compute just what the class's `forward` would for this call, and otherwise calls it.
"""

import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from headway import native
from headway.errors import InputError
from headway.torch import functions
from headway.torch.checks import FLOATS

Model = TypeVar("Model", bound=nn.Module)

FAMILIES = ("Llama", "Qwen2", "Qwen3")
# With fewer rows, as in decoding, a kernel saves less than its call costs.
LEAST_ROWS = 16

_ACTIVATIONS: dict[str, functions.Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
}
# The arguments that are understood, or that PyTorch's attention ignores. With any other, the original runs.
_KNOWN_ARGUMENTS = {
    *("inputs_embeds", "use_cache", "output_hidden_states", "return_dict"),
    *("num_items_in_batch", "shift_labels", "ignore_index"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
}


def patch(model: Model, *, fused_loss: bool = True) -> Model:
    """Make a transformers Llama, Qwen2 or Qwen3 model, or a wrapper of one, run on the kernels. Returns it.

    With `fused_loss`, a call with labels in training mode computes no logits, and gives None for them.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if not any(_role(module) == "Model" for module in modules):
        raise InputError(
            f"{type(model).__name__} cannot be patched: it holds no transformers model of these families: "
            f"{', '.join(FAMILIES)}. Build it from the modules of headway.torch, or use it as it is."
        )
    for name, parameter in model.named_parameters():
        if parameter.device.type not in ("cpu", "meta"):
            raise InputError(
                f"the kernels run on a CPU, but {name} is on {parameter.device}. Use it unpatched."
            )
    if not native.is_available():
        warnings.warn(f"The model stays unpatched: {native.status()}.", stacklevel=2)
        return model

    forwards: dict[str | None, Callable[..., Any] | None] = {
        "Linear": _linear if _multiplies_faster() else None,
        "RMSNorm": _rms_norm,
        "MLP": _mlp,
        "Attention": _attention,
        "Model": _decoder,
        "ForCausalLM": _causal_lm if fused_loss else None,
    }
    for module in modules:
        if _is_patched(module) and not hasattr(module.forward, "__wrapped__"):
            del module.forward
        # A `forward` that something else gave the module stays.
        if (forward := forwards.get(_role(module))) and "forward" not in vars(module):
            _replace_forward(module, forward)
    return model


def _role(module: nn.Module) -> str | None:
    """Such as "MLP", for the class that defines the module's `forward`."""
    owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
    if owner is nn.Linear:
        return "Linear"
    for family in FAMILIES:
        if owner.__module__ == f"transformers.models.{family.lower()}.modeling_{family.lower()}":
            return owner.__name__.removeprefix(family)
    return None


def _replace_forward(module: nn.Module, replacement: Callable[..., Any]) -> None:
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return replacement(self, *arguments, **keywords)

    # `generate` and `Trainer` read the signature.
    vars(forward).update(__signature__=inspect.signature(type(module).forward), is_from_headway=True)
    module.forward = types.MethodType(forward, module)


def _is_patched(module: nn.Module | None) -> bool:
    return module is not None and hasattr(module.forward, "is_from_headway")


def _multiplies_faster() -> bool:
    """PyTorch keeps its own products where it has matrix instructions that the kernels lack."""
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)()
    return native.instruction_set() != "portable" and not has_amx


def _suit_kernels(*tensors: Tensor) -> bool:
    """A subclass, such as a quantised or distributed tensor, does not."""
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != torch.bfloat16:
        return False
    return all(
        type(each) in (Tensor, nn.Parameter)
        and each.device.type == "cpu"
        and each.layout == torch.strided
        and each.dtype in FLOATS
        for each in tensors
    )


def _is_long(x: Tensor) -> bool:
    return x.numel() >= LEAST_ROWS * x.shape[-1]


def _can_be_skipped(module: nn.Module) -> bool:
    """Whether a kernel may do its work without calling it: it has no hook, and no other library's `forward`."""
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return not any(hooks) and (_is_patched(module) or "forward" not in module.__dict__)


def _linear(self: Any, input: Tensor) -> Tensor:
    agree = input.dtype == self.weight.dtype or torch.is_autocast_enabled("cpu")
    if agree and _suit_kernels(input, self.weight) and _is_long(input):
        return functions.linear(input, self.weight, self.bias)
    return type(self).forward(self, input)


def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    if _suit_kernels(hidden_states, self.weight) and _is_long(hidden_states):
        normed = functions.rms_norm(hidden_states, self.weight, epsilon=self.variance_epsilon)
        return normed.to(torch.promote_types(normed.dtype, self.weight.dtype))
    return type(self).forward(self, hidden_states)


def _mlp(self: Any, x: Tensor) -> Tensor:
    activation = _ACTIVATIONS.get(type(self.act_fn).__name__)
    if activation and _can_be_skipped(self.act_fn) and _suit_kernels(x) and _is_long(x):
        x = functions.autocast(x)
        return self.down_proj(functions.gated(self.gate_proj(x), self.up_proj(x), activation))
    return type(self).forward(self, x)


def _attention(self: Any, *arguments: Any, headway_segments: Any = None, **keywords: Any) -> Any:
    mask = keywords.get("attention_mask")
    # A hook may have put a real mask in place of the decoder's empty one.
    if headway_segments is None or arguments or mask is None or mask.numel():
        return type(self).forward(self, *arguments, **keywords)

    x = functions.autocast(keywords["hidden_states"])
    query, key, value = (
        project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    if hasattr(self, "q_norm"):
        query, key = self.q_norm(query).to(value.dtype), self.k_norm(key).to(value.dtype)
    # transformers repeats each angle, and may give one row of them for the whole batch.
    cos, sin = (
        each[..., : self.head_dim // 2].float().expand(x.shape[0], -1, -1).contiguous()
        for each in keywords["position_embeddings"]
    )
    query, key = functions.rope(query, cos, sin), functions.rope(key, cos, sin)
    # This is a cache that the decoder has just made, so it holds no earlier keys.
    if (cache := keywords.get("cache", keywords.get("past_key_values"))) is not None:
        cache.update(key.transpose(1, 2), value.transpose(1, 2), self.layer_idx)
    window = getattr(self, "sliding_window", None)
    of_queries, of_keys = headway_segments
    output, _ = functions.attend(query, key, value, of_queries, of_keys, self.scaling, window)
    return self.o_proj(output.flatten(2)), None


def _decoder(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Give the layers each token's segment, in place of a mask whose size is the square of the length."""
    inputs = input_ids if input_ids is not None else keywords.get("inputs_embeds")
    if not arguments and inputs is not None and _attends_natively(self, inputs, attention_mask, keywords):
        use_cache = self.config.use_cache if keywords.get("use_cache") is None else keywords["use_cache"]
        checkpoints = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        keywords["headway_segments"] = _segments(
            inputs, attention_mask, position_ids, use_cache and not checkpoints
        )
        # transformers passes on a mask of four dimensions as it is, and any other attention fails on this one.
        attention_mask = inputs.new_empty(0, 0, 0, 0, dtype=torch.bool)
    return type(self).forward(self, input_ids, attention_mask, position_ids, *arguments, **keywords)


def _attends_natively(decoder: Any, inputs: Tensor, mask: Any, keywords: dict[str, Any]) -> bool:
    config = decoder.config
    attentions: list[Any] = [getattr(layer, "self_attn", None) for layer in decoder.layers]
    return (
        config._attn_implementation == "sdpa"
        and getattr(config, "is_causal", True)
        and all(name in _KNOWN_ARGUMENTS or value is None for name, value in keywords.items())
        and (mask is None or (isinstance(mask, Tensor) and mask.shape == inputs.shape[:2]))
        and inputs.ndim == (3 if inputs.is_floating_point() else 2)
        and _suit_kernels(*decoder.norm.parameters())
        and all(_is_patched(each) and _attends_as_masked(each, config) for each in attentions)
    )


def _attends_as_masked(attention: Any, config: Any) -> bool:
    """transformers takes the window from the config as it is now, and causality from the layer too."""
    kinds = getattr(config, "layer_types", None)
    window = config.sliding_window if kinds and kinds[attention.layer_idx] == "sliding_attention" else None
    return (
        attention.is_causal
        and getattr(attention, "sliding_window", None) == window
        and not (attention.training and attention.attention_dropout)
    )


def _segments(
    inputs: Tensor, mask: Tensor | None, positions: Tensor | None, caches: bool
) -> tuple[Tensor, Tensor]:
    """Of the queries and of the keys, by transformers' rules."""
    whole = inputs.new_ones(inputs.shape[:2], dtype=torch.int32)
    if mask is not None:
        return whole, (mask != 0).int()  # No token attends to padding, but padding attends to the tokens.
    if positions is None:
        return whole, whole
    starts = positions.diff(prepend=positions[:, :1]) != 1
    if not caches:
        examples = starts.cumsum(-1).int().expand_as(whole)
        return examples, examples
    if not torch.compiler.is_compiling() and starts[:, 1:].any():
        warnings.warn(
            "These position ids are packed, but transformers lets packed examples attend to each other while it "
            "keeps a cache. Pass use_cache=False.",
            stacklevel=1,
        )
    return whole, whole


def _causal_lm(self: Any, *arguments: Any, **keywords: Any) -> Any:
    """Compute the loss without the logits."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    if len(arguments) > 3 or not _fuses_loss(self, keywords):
        return type(self).forward(self, *arguments, **keywords)
    labels = keywords.pop("labels")
    keywords.pop("logits_to_keep", None)
    outputs = self.model(*arguments, **keywords)

    ignored = keywords.get("ignore_index", -100)
    if (targets := keywords.get("shift_labels")) is None:
        targets = nn.functional.pad(labels, (0, 1), value=ignored)[..., 1:]
    is_target = targets.flatten() != ignored
    count = keywords.get("num_items_in_batch")
    count = is_target.sum() if count is None else torch.as_tensor(count)
    weights = torch.where(is_target, 1 / count, 0)
    hidden = outputs.last_hidden_state.flatten(0, 1)
    # With no target at all, transformers gives a loss of NaN and gradients of zero.
    loss = functions.head_loss(hidden, self.lm_head.weight, targets.flatten(), weights) + 0 / count
    others = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
    return CausalLMOutputWithPast(loss=loss, **others)


def _fuses_loss(model: Any, keywords: dict[str, Any]) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    head, kept = model.lm_head, keywords.get("logits_to_keep", 0)
    return (
        model.training
        and keywords.get("labels") is not None
        and isinstance(kept, int)
        and kept == 0
        # In a tuple with no logits, something else would take their place.
        and model.config.return_dict
        and keywords.get("return_dict") is not False
        and model.loss_function is ForCausalLMLoss
        and type(head) is nn.Linear
        and head.bias is None
        and _can_be_skipped(head)
        and _suit_kernels(head.weight)
    )
