"""The config by which a transformers model in memory computes."""

import json
from typing import Any


def config_fields(config: Any) -> dict[str, Any]:
    """A transformers config in memory, as the config.json from which transformers would build the same model."""
    fields: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    rope = fields.get("rope_parameters") or {}
    # transformers 5 copies the factor into rope_parameters when it reads a file. One that is set later has no effect.
    if rope.get("rope_type") == "default" and "partial_rotary_factor" not in rope:
        fields.pop("partial_rotary_factor", None)
    return fields


def config_json(model: Any) -> str | None:
    """None unless it is a transformers model.

    Releases of transformers differ in the epsilon of latent attention and in the limits of Mamba's time step, so those
    are taken from the model's modules.
    """
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return None
    config = config_fields(model.config)
    norms = (layer for path, layer in model.named_modules() if path.endswith(".kv_a_layernorm"))
    text_config = config.get("text_config") or config
    if "kv_lora_rank" in text_config and (epsilon := getattr(next(norms, None), "variance_epsilon", None)):
        text_config["latent_norm_eps"] = epsilon
    if "time_step_limit" in text_config:
        limits = {tuple(layer.time_step_limit) for layer in model.modules() if hasattr(layer, "time_step_limit")}
        text_config["time_step_limit"] = max(limits, default=text_config["time_step_limit"])
    return json.dumps(config)
