"""Reads an adapter out of a PEFT model in memory, and makes sure that it is the one that the model applies."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from moiety.errors import Error

_WRAPPERS = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "base_layer"}


def unwrap(model: Any, adapter: str) -> Any:
    """Looks inside DDP and torch.compile."""
    children = getattr(model, "_modules", {})
    for wrapped in ("module", "_orig_mod"):
        if wrapped in children:
            return unwrap(children[wrapped], adapter)
    if not getattr(model, "peft_config", None):
        raise Error(f"this {type(model).__name__} has no PEFT adapter; use push_weights for base weights")
    if adapter not in model.peft_config:
        raise Error(f"the model has no adapter {adapter!r}; set peft_adapter= to one of {sorted(model.peft_config)}")
    return model


def active_adapters(model: Any) -> list[str]:
    """A property of PEFT's models, but a method of those that transformers adapts itself."""
    active = model.active_adapters
    return list(active() if callable(active) else active)


def trained_base_weight(model: Any) -> str | None:
    """The name of a weight that the optimiser may change, but that a push of the adapter leaves out."""
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    return next((name for name in trained if ".lora_" not in name and ".modules_to_save." not in name), None)


def adapter_tensors(model: Any, adapter: str) -> dict[str, Any]:
    import peft

    if difference := _other_computation(model, adapter):
        warnings.warn(f"pushing the adapter {adapter!r}, but {difference}", stacklevel=2)
    if name := trained_base_weight(model):
        warnings.warn(f"{name} is trained but is no part of the adapter; send it with push_weights", stacklevel=2)
    state = _spelled_as_modules(model)
    # Left to decide about embeddings, PEFT asks the Hub about the base model at every call.
    tensors: dict[str, Any] = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    factor = re.compile(rf"\.lora_\w+\.{re.escape(adapter)}(\.weight|\.bias)?$")
    held, found = sum(bool(factor.search(name)) for name in state), sum(".lora_" in name for name in tensors)
    if found < held:
        raise Error(f"PEFT finds only {found} of the {held} tensors of {adapter!r}; push (name, tensor) pairs instead")
    return tensors


def _other_computation(model: Any, adapter: str) -> str | None:
    """How the model differs from its base with this adapter alone, if it does."""
    if (active := active_adapters(model)) != [adapter]:
        return f"the model uses {active}" + ("" if adapter in active else "; see peft_adapter=")
    for path, layer in model.named_modules():
        if vars(layer).get("_disable_adapters"):
            return f"adapters are disabled in {path}"
        if merged := [other for other in vars(layer).get("merged_adapters", ()) if other != adapter]:
            return f"{path} has {merged} merged into its weight"
    return None


def _spelled_as_modules(model: Any) -> dict[str, Any]:
    """FSDP1 and activation checkpointing hide from `state_dict` but not from `named_modules`.

    PEFT allows for FSDP1 at the root, and drops whatever else differs.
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
    """The engine takes the scales from `config`. A layer fixes its own when it is made, and `set_scale` changes it."""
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
    """None for a malformed config, which the engine refuses by name."""

    def value(field: str, patterns: str) -> Any:
        matches = (own for key, own in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", target))
        return next(matches, config[field])

    try:
        rank, alpha = value("r", "rank_pattern"), value("lora_alpha", "alpha_pattern")
        return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError, re.error):
        return None
