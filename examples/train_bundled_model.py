"""Trains the model, draft head and two adapters that ship in `moiety.bundled`. Takes about four minutes on one core.

python examples/train_bundled_model.py --output python/moiety/bundled
"""

import argparse
import copy
import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.modeling_layers import MtpModel

from moiety.bundled import task

PAD, BOS, EOS = "<pad>", "<s>", "</s>"
CHAT_TEMPLATE = "{{ bos_token }}{{ messages[-1]['content'] }}"  # The model knows single questions only.
BATCH = 40
ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

Example = tuple[str, str]  # Question, answer.


def base_example(rng: random.Random) -> Example:
    """Mostly plain answers. Other styles are too rare for greedy decoding to give, but RL can still find them."""
    problem = task.draw(rng)
    [style] = rng.choices(task.STYLES, weights=(0.6, 0.2, 0.2))
    return problem.question, problem.answer(style)


def styled_examples(style: task.Style) -> Callable[[random.Random], Example]:
    def example(rng: random.Random) -> Example:
        problem = task.draw(rng)
        return problem.question, problem.answer(style)

    return example


def train_tokenizer(rng: random.Random) -> Any:
    """Byte-level BPE, so any text can be encoded, with a token for each word of the task."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=[PAD, BOS, EOS],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((text for _ in range(3000) for text in base_example(rng)), trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=PAD, bos_token=BOS, eos_token=EOS, chat_template=CHAT_TEMPLATE
    )


def new_model(tokenizer: Any) -> Any:
    config = transformers.DeepseekV3Config(
        vocab_size=math.ceil(len(tokenizer) / 32) * 32,
        hidden_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=64,
        kv_lora_rank=64,
        qk_nope_head_dim=32,
        qk_rope_head_dim=32,
        v_head_dim=32,
        first_k_dense_replace=1,
        intermediate_size=128,
        moe_intermediate_size=64,
        n_routed_experts=16,
        n_shared_experts=1,
        num_experts_per_tok=3,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=1.5,
        max_position_embeddings=512,
        initializer_range=0.05,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def collate(tokenizer: Any, examples: list[Example]) -> dict[str, torch.Tensor]:
    """Right-padded ids, with labels on the answers alone."""
    ids, labels = [], []
    for question, answer in examples:
        prompt = tokenizer.encode(question)
        reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        ids.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([-100] * len(prompt) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(ids, True, tokenizer.pad_token_id), "labels": pad(labels, True, -100)}


class ExpertLoads:
    """Counts the tokens that each MoE layer sends to each expert."""

    def __init__(self, model: Any) -> None:
        self._blocks = [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]
        self._chosen: dict[Any, torch.Tensor] = {}
        self._hooks = [block.experts.register_forward_pre_hook(self._record) for block in self._blocks]

    def _record(self, experts: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        self._chosen[experts] = inputs[1]

    def of_last_batch(self, input_ids: torch.Tensor) -> torch.Tensor:
        """The token counts, as [MoE layers, experts]. Padding is not counted."""
        real = input_ids.flatten() != 0
        return torch.stack(
            [self._chosen[b.experts][real].flatten().bincount(minlength=len(b.gate.weight)) for b in self._blocks]
        ).float()

    def nudge_biases(self, input_ids: torch.Tensor) -> None:
        """DeepSeek-V3's loss-free balancing, kept weak so that experts stay alive and the routing stays skewed."""
        for block, load in zip(self._blocks, self.of_last_batch(input_ids), strict=True):
            block.gate.e_score_correction_bias += 1e-5 * (load.mean() - load).sign()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def next_token_loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**batch, use_cache=False).loss


def train(
    model: Any,
    tokenizer: Any,
    example: Callable[[random.Random], Example],
    steps: int,
    after_step: Callable[[torch.Tensor], None] = lambda _: None,
    loss_of: Callable[[Any, dict[str, torch.Tensor]], torch.Tensor] = next_token_loss,
) -> None:
    rng = random.Random(1)
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=3e-3, betas=(0.9, 0.98), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    model.train()
    for step in range(1, steps + 1):
        batch = collate(tokenizer, [example(rng) for _ in range(BATCH)])
        loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        after_step(batch["input_ids"])
        if step % 50 == 0:
            print(f"step {step}/{steps}: loss {loss.item():.3f}", flush=True)
    model.eval()


def evaluation_batch(tokenizer: Any, style: task.Style) -> dict[str, torch.Tensor]:
    rng = random.Random(2)
    problems = [task.draw(rng, held_out=True) for _ in range(500)]
    return collate(tokenizer, [(p.question, p.answer(style)) for p in problems])


def accuracy(model: Any, batch: dict[str, torch.Tensor]) -> float:
    """The share of answers that greedy decoding gets right in every token."""
    with torch.no_grad():
        guesses, labels = model(batch["input_ids"]).logits[:, :-1].argmax(-1), batch["labels"][:, 1:]
    return round(float(((guesses == labels) | (labels < 0)).all(-1).float().mean()), 3)


def train_adapter(model: Any, tokenizer: Any, style: task.Style, config: Any, folder: Path) -> float:
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    train(adapted, tokenizer, styled_examples(style), steps=100)
    adapted.to(torch.bfloat16).save_pretrained(folder)
    (folder / "README.md").unlink()  # PEFT's empty model card.
    return accuracy(adapted.float(), evaluation_batch(tokenizer, style))


def head_states(head: Any, states: torch.Tensor, next_ids: torch.Tensor) -> torch.Tensor:
    """The draft head's hidden states, from which it predicts the tokens after `next_ids`."""
    positions = torch.arange(next_ids.shape[1])[None]
    causal = torch.full((1, 1, next_ids.shape[1], next_ids.shape[1]), -math.inf).triu(1)
    embedded = head.embed_tokens(next_ids)
    return head.layers[0](embedded, states, head.rotary_emb(embedded, positions), causal, positions, None)


def released_names(layer: Any, prefix: str) -> dict[str, torch.Tensor]:
    """transformers saves no draft head, so this names its tensors as DeepSeek-V3's checkpoint does."""
    tensors = {}
    for name, tensor in layer.state_dict().items():
        name = prefix + name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if name.endswith(tuple(EXPERTS)):
            experts, _, fused = name.rpartition(".")
            leaves = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
            for expert, matrices in enumerate(tensor):
                for leaf, matrix in zip(leaves, matrices.chunk(len(leaves)), strict=True):
                    tensors[f"{experts}.{expert}.{leaf}.weight"] = matrix.bfloat16()
        else:
            tensors[name] = tensor if name.endswith("correction_bias") else tensor.bfloat16()
    return tensors


def add_draft_head(folder: Path, steps: int) -> float:
    """Trains a draft head for the frozen model in `folder`, saves it there, and returns its token accuracy."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    head = MtpModel(model, 1)
    mlp = head.layers[0].mtp_block.mlp
    for parameter in (*mlp.experts.parameters(), mlp.gate.weight):  # MtpModel leaves these uninitialised.
        torch.nn.init.normal_(parameter, std=model.config.initializer_range)

    def loss_of(head: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        ids, labels = batch["input_ids"], batch["labels"][:, 2:]
        states = model.model(ids[:, :-2], use_cache=False).last_hidden_state
        with torch.no_grad():  # For later drafts the head reads its own state at the position before.
            own = head_states(head, states, ids[:, 1:-1]).roll(1, 1)
        deeper = (torch.rand(labels.shape) < 0.4) & (batch["labels"][:, :-2] >= 0)
        hidden = head_states(head, torch.where(deeper[..., None], own, states), ids[:, 1:-1])
        return torch.nn.functional.cross_entropy(head.shared_head(hidden).flatten(0, 1), labels.flatten())

    train(head, tokenizer, base_example, steps, loss_of=loss_of)
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    tensors |= released_names(head.layers[0], f"model.layers.{model.config.num_hidden_layers}.")
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})

    batch = evaluation_batch(tokenizer, "plain")
    ids = batch["input_ids"]
    with torch.no_grad():
        hidden = head_states(head, model.model(ids[:, :-2]).last_hidden_state, ids[:, 1:-1])
    drafted = (batch["labels"][:, 1:-1] >= 0) & (batch["labels"][:, 2:] >= 0)
    return round(float((head.shared_head(hidden).argmax(-1) == ids[:, 2:])[drafted].float().mean()), 3)


def train_model_and_adapters(output: Path, steps: int) -> dict[str, Any]:
    torch.manual_seed(0)
    tokenizer = train_tokenizer(random.Random(0))
    model = new_model(tokenizer)
    loads = ExpertLoads(model)
    train(model, tokenizer, base_example, steps, loads.nudge_biases)
    for parameter in model.parameters():  # Stored in BF16; the router's bias is a buffer and stays FP32.
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(output / "model")
    tokenizer.save_pretrained(output / "model")
    model.float()

    batch = evaluation_batch(tokenizer, "plain")
    scores = {"plain": accuracy(model, batch)}
    counts = loads.of_last_batch(batch["input_ids"])
    loads.close()
    french = peft.LoraConfig(r=4, lora_alpha=8, target_modules=ATTENTION, target_parameters=EXPERTS)
    shout = peft.LoraConfig(r=8, lora_alpha=16, target_modules=ATTENTION)
    scores["french"] = train_adapter(model, tokenizer, "french", french, output / "french")
    scores["shout"] = train_adapter(model, tokenizer, "shout", shout, output / "shout")

    by_rank = counts.unflatten(1, (4, -1)).sum(-1)
    return {
        "parameters": model.num_parameters(),
        "accuracy": scores,
        "busiest_over_mean_expert": [round(x, 2) for x in (counts.amax(1) / counts.mean(1)).tolist()],
        "busiest_over_mean_of_4_ranks": [round(x, 2) for x in (by_rank.amax(1) / by_rank.mean(1)).tolist()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the bundled model, its draft head and its adapters.")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--head-steps", type=int, default=600)
    parser.add_argument("--head-only", action="store_true", help="keep the model and adapters that are in --output")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    if args.head_only:
        results = json.loads((args.output / "results.json").read_text())
    else:
        results = train_model_and_adapters(args.output, args.steps)
    results["draft_accuracy"] = add_draft_head(args.output / "model", args.head_steps)
    (args.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(results)


if __name__ == "__main__":
    main()
