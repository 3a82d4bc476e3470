"""Reads an adapter out of a PEFT model in memory, and makes sure that it is the one that the model applies."""

import math
import re
import sys
from collections.abc import Mapping
from typing import Any

from moiety.errors import Error

_WRAPPERS = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "base_layer"}


def without_wrappers(model: Any) -> Any:
    """The model inside any DDP and torch.compile wrappers."""
    children = getattr(model, "_modules", {})
    inner = children.get("module", children.get("_orig_mod"))
    return model if inner is None else without_wrappers(inner)


def unwrap(model: Any, adapter: str) -> Any:
    """The PEFT model inside any wrappers, which must have this adapter."""
    model = without_wrappers(model)
    if not getattr(model, "peft_config", None):
        raise Error(f"this {type(model).__name__} has no PEFT adapter; use push_weights for base weights")
    if adapter not in model.peft_config:
        raise Error(f"the model has no adapter {adapter!r}; set peft_adapter= to one of {sorted(model.peft_config)}")
    return model


def active_adapters(model: Any) -> list[str]:
    """`active_adapters` is a property of a PeftModel, but a method of a model after transformers' `add_adapter`."""
    active = model.active_adapters
    return list(active() if callable(active) else active)


def adapter_config(model: Any, adapter: str) -> dict[str, Any]:
    """Unsloth marks a config only when it saves one. The mark makes the engine ask for its layout of fused experts."""
    config: dict[str, Any] = model.peft_config[adapter].to_dict()
    return config | {"unsloth_fixed": True} if "unsloth_zoo" in sys.modules else config


def adapter_tensors(model: Any, adapter: str) -> dict[str, Any]:
    """The adapter's tensors, under the names that PEFT would save them with."""
    import peft

    state = _spelled_as_modules(model)
    # Without save_embedding_layers, PEFT would ask the Hugging Face Hub about the base model at every call.
    tensors: dict[str, Any] = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    factor = re.compile(rf"\.lora_\w+\.{re.escape(adapter)}(\.weight|\.bias)?$")
    held, found = sum(bool(factor.search(name)) for name in state), sum(".lora_" in name for name in tensors)
    if found < held:
        raise Error(f"PEFT finds only {found} of the {held} tensors of {adapter!r}; push (name, tensor) pairs instead")
    return tensors


def _spelled_as_modules(model: Any) -> dict[str, Any]:
    """The state dict, with each name spelled as `named_modules` spells its module.

    The wrappers of FSDP1 and activation checkpointing appear in `named_modules` but not in `state_dict`. PEFT matches
    one against the other, and silently drops a tensor if they differ by more than FSDP1's wrapper at the root.
    """
    fsdp = "_fsdp_wrapped_module."
    paths = [path.removeprefix(fsdp) for path, _ in model.named_modules(remove_duplicate=False)]
    spelled = {path.replace(fsdp, "").replace("._checkpoint_wrapped_module", ""): path for path in paths}
    state = {}
    for name, tensor in model.state_dict().items():
        module, dot, leaf = name.rpartition(".")
        state[spelled.get(module, module) + dot + leaf] = tensor
    return state


def check_scales(model: Any, adapter: str, config: Mapping[str, Any]) -> None:
    """Refuses a model whose layers scale the adapter otherwise than `config`, from which the engine takes the scales.

    A layer computes its scale once, when it is made, so `set_scale` or a later edit of the config makes them differ.
    """
    for path, layer in model.named_modules():
        scaling = vars(layer).get("scaling")
        if not isinstance(scaling, dict) or adapter not in scaling or not hasattr(layer, "lora_alpha"):
            continue
        target = _target_name(path, layer)
        configured = _configured_scale(config, target)
        if configured is not None and not math.isclose(scaling[adapter], configured, rel_tol=1e-6):
            raise Error(
                f"{target} scales {adapter!r} by {scaling[adapter]:g}, but its config gives {configured:g}: one of "
                "them has changed since the adapter was made; undo that, or give a config= with the model's scales"
            )


def _target_name(path: str, layer: Any) -> str:
    """The module or parameter in the base model, which is what PEFT matches patterns against."""
    name = ".".join(part for part in path.split(".") if part not in _WRAPPERS).removeprefix("base_model.model.")
    parameter = vars(layer).get("parameter_name")
    return f"{name}.{parameter}" if parameter else name


def _configured_scale(config: Mapping[str, Any], target: str) -> float | None:
    """The scale that a config gives a target, or None if the config is malformed, which the engine will report."""

    def value(field: str, patterns: str) -> Any:
        matches = (own for key, own in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", target))
        return next(matches, config[field])

    try:
        rank, alpha = value("r", "rank_pattern"), value("lora_alpha", "alpha_pattern")
        return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError, re.error):
        return None
