"""The model shapes that benchmarks run with dummy weights, and random adapters for them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

CONFIGS = Path(__file__).parent / "configs"
QWEN = "qwen3-30b-a3b"
GPT_OSS = "gpt-oss-120b"
DEEPSEEK = "deepseek-v3-4-layers"
DEEPSEEK_V4 = "deepseek-v4-flash-4-layers"
GLM = "glm-4.7-flash"
QWEN35 = "qwen3.5-35b-a3b-32-layers"
QWEN35_122B = "qwen3.5-122b-a10b"


@dataclass(frozen=True)
class Shape:
    folder: Path
    layers: int
    vocabulary: int
    hidden: int
    query_width: int
    key_width: int
    experts: int
    top_k: int
    expert_width: int


def read_config(name: str | Path) -> dict[str, Any]:
    """`name` is a folder in CONFIGS, or an absolute path."""
    config: dict[str, Any] = json.loads((CONFIGS / name / "config.json").read_text())
    return config


def read_shape(name: str | Path) -> Shape:
    config = read_config(name)
    config = config.get("text_config", config)
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", config["hidden_size"] // heads)
    return Shape(
        folder=CONFIGS / name,
        layers=config["num_hidden_layers"],
        vocabulary=config["vocab_size"],
        hidden=config["hidden_size"],
        query_width=heads * head_dim,
        key_width=config.get("num_key_value_heads", heads) * head_dim,
        experts=config.get("num_experts") or config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        expert_width=config.get("moe_intermediate_size") or config["intermediate_size"],
    )


def write_adapter(folder: Path, shape: Shape, *, rank: int, experts: bool) -> Path:
    """An adapter on attention, and with `experts` on every expert too, each with factors of its own."""
    hidden, width = shape.hidden, shape.expert_width
    matrices = {
        "self_attn.q_proj": (shape.query_width, hidden),
        "self_attn.k_proj": (shape.key_width, hidden),
        "self_attn.v_proj": (shape.key_width, hidden),
        "self_attn.o_proj": (hidden, shape.query_width),
    }
    for expert in range(shape.experts if experts else 0):
        matrices |= {f"mlp.experts.{expert}.{name}_proj": (width, hidden) for name in ("gate", "up")}
        matrices[f"mlp.experts.{expert}.down_proj"] = (hidden, width)

    # Drawing every value would take longer than most benchmarks, so each factor is a random stretch of one series.
    rng = np.random.default_rng(0)
    series = rng.standard_normal(16 * rank * max(map(max, matrices.values())), np.float32)

    @functools.cache
    def scaled(deviation: float) -> np.ndarray[Any, Any]:
        return (series * deviation).astype(ml_dtypes.bfloat16)

    def factor(rows: int, columns: int, gain: float) -> np.ndarray[Any, Any]:
        start = rng.integers(len(series) - rows * columns)
        return scaled(gain / columns**0.5)[start : start + rows * columns].reshape(rows, columns)

    tensors = {}
    for layer in range(shape.layers):
        for module, (outputs, inputs) in matrices.items():
            path = f"base_model.model.model.layers.{layer}.{module}"
            tensors[f"{path}.lora_A.weight"] = factor(rank, inputs, gain=1)
            tensors[f"{path}.lora_B.weight"] = factor(outputs, rank, gain=0.1)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({module.split(".")[-1] for module in matrices}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
