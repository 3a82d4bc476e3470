"""The model shapes that benchmarks run with dummy weights, and random adapters for them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

CONFIGS = Path(__file__).parent / "configs"
QWEN = "qwen3-30b-a3b"
GPT_OSS = "gpt-oss-120b"
DEEPSEEK = "deepseek-v3-4-layers"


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


def read_shape(name: str | Path) -> Shape:
    """`name` is a folder in CONFIGS, or an absolute path."""
    folder = CONFIGS / name
    config = json.loads((folder / "config.json").read_text())
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", config["hidden_size"] // heads)
    return Shape(
        folder=folder,
        layers=config["num_hidden_layers"],
        vocabulary=config["vocab_size"],
        hidden=config["hidden_size"],
        query_width=heads * head_dim,
        key_width=config.get("num_key_value_heads", heads) * head_dim,
        experts=config.get("num_experts") or config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        expert_width=config.get("moe_intermediate_size", config["intermediate_size"]),
    )


def write_adapter(folder: Path, shape: Shape, *, rank: int, experts: bool) -> Path:
    """An adapter on attention, and with `experts` on every expert too, each with factors of its own."""
    hidden, width = shape.hidden, shape.expert_width
    matrices: dict[str, tuple[tuple[int, ...], int, int]] = {
        "self_attn.q_proj": ((), shape.query_width, hidden),
        "self_attn.k_proj": ((), shape.key_width, hidden),
        "self_attn.v_proj": ((), shape.key_width, hidden),
        "self_attn.o_proj": ((), hidden, shape.query_width),
    }
    if experts:
        matrices["mlp.experts.gate_proj"] = matrices["mlp.experts.up_proj"] = ((shape.experts,), width, hidden)
        matrices["mlp.experts.down_proj"] = ((shape.experts,), hidden, width)

    device = "cuda" if torch.cuda.is_available() else "cpu"

    def factor(*size: int, gain: float) -> torch.Tensor:
        return (torch.randn(size, device=device) * gain / size[-1] ** 0.5).bfloat16().cpu()

    tensors = {}
    for layer in range(shape.layers):
        for module, (stack, outputs, inputs) in matrices.items():
            path = f"base_model.model.model.layers.{layer}.{module}"
            tensors[f"{path}.lora_A.weight"] = factor(*stack, rank, inputs, gain=1)
            tensors[f"{path}.lora_B.weight"] = factor(*stack, outputs, rank, gain=0.1)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": [m.split(".")[-1] for m in matrices],
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
