"""Times the comparison of a trainer's base with the engine's, at the Qwen3-30B-A3B shape. Needs $MOIETY_BIN.

The engine holds all of its random weights. So that the trainer fits on the same GPU, its layers share one layer's
memory. It therefore differs from the engine, and is refused after every tensor has been compared.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import moiety
from moiety.policy.check import PolicyCheck
from moiety.trainer.group import Group

MODEL = Path(__file__).parent / "configs" / "qwen3-30b-a3b"


def build_trainer(folder: Path, device: str) -> Any:
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    memory: dict[Any, Any] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.shape not in memory:
                memory[parameter.shape] = torch.randn(parameter.shape, dtype=torch.bfloat16, device=device)
            setattr(module, name, torch.nn.Parameter(memory[parameter.shape]))
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"]))


def seconds_to_refuse(check: PolicyCheck, model: Any) -> float:
    start = time.perf_counter()
    try:
        check.check_adapter(model, "default", Group(None))
    except moiety.Error as error:
        if "more than rounding" in error.message:
            return round(time.perf_counter() - start, 3)
        raise
    raise RuntimeError("the check has accepted a trainer with other weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=MODEL, help="a folder with a config.json")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    args = parser.parse_args()

    model = build_trainer(args.model, args.device)
    flags = ["--device", args.device, "--load-format", "dummy", "--max-loras", "0"]
    flags += ["--max-model-len", "1024", "--max-num-seqs", "8", "--num-gpu-blocks-override", "256"]
    with moiety.launch(args.model, args=flags, quiet=True) as engine:
        check = PolicyCheck(engine.connection)
        figures = {"first_seconds": seconds_to_refuse(check, model)}  # Both sides take their samples.
        figures["repeated_seconds"] = seconds_to_refuse(check, model)
        figures["new_client_seconds"] = seconds_to_refuse(PolicyCheck(engine.connection), model)
        engine.push_weights({"model.norm.weight": torch.ones(model.config.hidden_size)}, partial=True)
        figures["after_base_push_seconds"] = seconds_to_refuse(check, model)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
