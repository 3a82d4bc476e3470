"""Turns verl's rollout and model settings into the engine's flags, and refuses those that it cannot honour.

`rollout` is verl's `RolloutConfig`. `model` is its `HFModelConfig`, or the part of Hydra's config that describes one.
"""

import json
from collections.abc import Mapping
from typing import Any

from verl.utils.py_functional import convert_to_regular_types

from moiety.errors import Error
from moiety.verl import NAME

ADAPTER = "policy"

# For each setting: the values that can be honoured, and what to say about any other.
_SUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "pipeline_model_parallel_size": ((1,), "use tensor, data or expert parallelism"),
    "dtype": (("bfloat16", "auto", "float32"), "use bfloat16"),
    "load_format": (("dummy", "auto", "safetensors"), "use dummy, auto or safetensors"),
    "logprobs_mode": (
        ("processed_logprobs", "temperature_logprobs", "raw_logprobs"),
        "use processed_logprobs, temperature_logprobs or raw_logprobs",
    ),
    "quantization": ((None, "fp8"), "use fp8, or a quantised checkpoint"),
    "quantization_config_file": ((None,), "the engine quantises only to block FP8"),
    "qat.enable": ((None, False), "the engine cannot read the formats that verl quantises to"),
    "enable_chunked_prefill": ((True,), "the engine always splits long prompts"),
    "cudagraph_capture_sizes": ((None,), "the engine chooses its graphs from max_num_seqs"),
    "scheduling_policy": (("fcfs",), "verl sends priorities only to vLLM"),
    "prometheus.enable": (
        (False,),
        f"scrape the engine itself, with metrics_port and api_key_file in engine_kwargs.{NAME}",
    ),
    "profiler.enable": ((None, False), "set it to False, since it follows the actor's by default"),
}
# `engine_kwargs` may not change these. verl places the ranks, and its workers must reach the engine. It also decides by
# `rollout.load_format` whether to send an adapter's base, so dummy weights that it does not know of would stay.
_RESERVED_FLAGS = ("tensor_parallel_size", "data_parallel_size", "host", "admin_key_file", "load_format")


def check(rollout: Any, model: Any, *, standalone: bool) -> None:
    """Raises one error that names every setting that cannot be honoured."""
    problems = [
        f"rollout.{name}={value} ({advice})"
        for name, (allowed, advice) in _SUPPORTED.items()
        if (value := _lookup(rollout, name)) not in allowed
    ]
    if _lookup(rollout, "mtp.enable_rollout") and rollout.mtp.method != "mtp":
        problems.append(f"model.mtp.method={rollout.mtp.method} (use mtp)")
    if standalone and live_lora_rank(model):
        problems.append(
            "model.lora.merge=False (verl sends a standalone replica only the base weights, so its rollouts would "
            "never learn; set it to True)"
        )
    problems += [
        f"rollout.engine_kwargs.{NAME}.{name} (it follows from verl's own settings)"
        for name in _engine_kwargs(rollout)
        if name in _RESERVED_FLAGS
    ]
    if problems:
        raise Error(f"rollout.name={NAME} cannot honour " + "; ".join(problems))


def live_lora_rank(model: Any) -> int:
    """The LoRA rank of the adapter that verl sends apart from the base weights, or 0 if it sends none."""
    ranks: list[int] = [_lookup(model, name) or 0 for name in ("lora_rank", "lora.rank")]  # FSDP's and Megatron's.
    return 0 if _lookup(model, "lora.merge") else max(ranks)


def engine_flags(rollout: Any, model: Any, *, is_policy: bool) -> list[str]:
    """The flags of `moiety serve`. Only the policy gets pushes, so a teacher always loads its checkpoint."""
    lora_rank = live_lora_rank(model)
    drafts = _lookup(rollout, "mtp.enable") and rollout.mtp.enable_rollout
    options = {
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "data_parallel_size": rollout.data_parallel_size,
        "enable_expert_parallel": rollout.expert_parallel_size > 1,
        "dtype": rollout.dtype,
        "quantization": rollout.quantization,
        "gpu_memory_utilization": rollout.gpu_memory_utilization,
        "max_model_len": rollout.max_model_len,
        "max_num_seqs": rollout.max_num_seqs,
        "max_num_batched_tokens": rollout.max_num_batched_tokens,
        "enforce_eager": rollout.enforce_eager,
        "enable_prefix_caching": rollout.enable_prefix_caching,
        "deterministic": rollout.full_determinism,
        "num_speculative_tokens": rollout.mtp.num_speculative_tokens if drafts else None,
        "hf_overrides": _config_overrides(model) or None,
        "max_loras": 1 if lora_rank else 0,
        "max_lora_rank": lora_rank or None,
        "fully_sharded_loras": bool(lora_rank and _lookup(model, "lora.fully_sharded_loras")),
    } | _engine_kwargs(rollout)
    # A push need not bring the draft head, which would then stay random.
    has_head = options["num_speculative_tokens"] or "mtp" in str(options.get("speculative_config"))
    if is_policy and rollout.load_format == "dummy" and not has_head:
        options["load_format"] = "dummy"
    options.setdefault("no_enable_prefix_caching", not options.pop("enable_prefix_caching"))
    return [word for name, value in options.items() for word in _flag(name, value)]


def _flag(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, Mapping):
        return [flag, json.dumps(value)]
    return [flag, *map(str, value if isinstance(value, list) else [value])]


def _engine_kwargs(rollout: Any) -> dict[str, Any]:
    given = convert_to_regular_types(rollout.engine_kwargs.get(NAME) or {})
    return {name.replace("-", "_"): value for name, value in given.items() if value is not None}


def _config_overrides(model: Any) -> dict[str, Any]:
    """What verl changes in config.json for the trainer. Megatron's settings keep that under `model_config`."""
    overrides = convert_to_regular_types(model.get("override_config") or {})
    return {
        key: value for key, value in overrides.get("model_config", overrides).items() if key != "attn_implementation"
    }


def _lookup(config: Any, path: str) -> Any:
    """The value at a dotted path, or None if a section on the way is unset."""
    for name in path.split("."):
        config = None if config is None else config.get(name)
    return config
