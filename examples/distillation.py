"""On-policy distillation: the student samples, a teacher scores those tokens, and the student moves towards it.

The teacher is the bundled model with its French adapter, and the student is the same model with a new adapter.

    python examples/distillation.py
"""

import argparse
import random
from typing import Any

import peft
import torch
import transformers

import moiety
from moiety import bundled
from moiety.bundled import task

LORA = peft.LoraConfig(
    r=8,
    lora_alpha=64,
    target_modules=["layers.2.self_attn.o_proj"],
    target_parameters=["layers.2.mlp.experts.down_proj"],
)
ALTERNATIVES = 16


def teacher_choices(
    teacher: moiety.Client, samples: list[moiety.Sample], adapter: str | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The teacher's likeliest tokens in place of each sampled one, with their log-probabilities: [tokens, k]."""
    sequences = [sample.prompt_token_ids + sample.token_ids for sample in samples]
    scored = teacher.score(sequences, adapter=adapter, prompt_logprobs=ALTERNATIVES)
    ids, logprobs = [], []
    for sample, scores in zip(samples, scored, strict=True):
        if scores.prompt_top_token_ids is None or scores.prompt_top_logprobs is None:
            raise RuntimeError("the teacher's request was aborted")
        ids += scores.prompt_top_token_ids[len(sample.prompt_token_ids) :]
        logprobs += scores.prompt_top_logprobs[len(sample.prompt_token_ids) :]
    return torch.tensor(ids), torch.tensor(logprobs)


def student_logprobs(student: Any, samples: list[moiety.Sample]) -> torch.Tensor:
    """The trainer's distribution for each sampled token, with gradients: [tokens, vocabulary]."""
    sequences = [torch.tensor(sample.prompt_token_ids + sample.token_ids) for sample in samples]
    padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)  # On the right, so it needs no mask.
    pairs = zip(student(input_ids=padded).logits, samples, strict=True)
    return torch.cat([logits[len(s.prompt_token_ids) - 1 :][: len(s.token_ids)] for logits, s in pairs]).log_softmax(-1)


def distil(engine: moiety.Client, steps: int) -> list[tuple[float, float]]:
    """Returns each step's divergence from the teacher, in nats a token, and its share of right answers in French."""
    engine.push_adapter("teacher", bundled.FRENCH_ADAPTER)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(bundled.MODEL, dtype=torch.float32)
    student = peft.get_peft_model(base, LORA)
    optimiser = torch.optim.Adam([p for p in student.parameters() if p.requires_grad], lr=1e-2)
    rng, history = random.Random(0), []
    for step in range(steps):
        engine.push_adapter("student", student, version=step)
        problems = [task.draw(rng) for _ in range(32)]
        samples = engine.generate([p.question for p in problems], adapter="student", max_tokens=20, seed=step)

        ids, wanted = teacher_choices(engine, samples, "teacher")
        actual = student_logprobs(student, samples).gather(-1, ids)
        loss = (wanted.exp() * (wanted - actual)).sum(-1).mean()  # KL(teacher || student), over those tokens.
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

        right = sum(s.text == p.french for s, p in zip(samples, problems, strict=True)) / len(samples)
        history.append((loss.item(), right))
        print(f"step {step:3}  divergence {loss.item():.3f}  right in French {right:.2f}")
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description="Distil the bundled French adapter into a new one, on policy.")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    with moiety.launch(bundled.MODEL, quiet=True) as engine:
        distil(engine, args.steps)


if __name__ == "__main__":
    main()
