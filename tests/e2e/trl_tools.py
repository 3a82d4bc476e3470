"""TRL's trainers on the bundled model, and a chat format in which that model calls a tool."""

import itertools

import datasets
import peft
import transformers
import trl

import moiety.trl
from moiety import bundled
from rig.engine import serve
from rig.models import load_model

CONTEXT = 64
PROMPTS = ["Sort two one six. Count", "Reverse cat dog owl. Sort", "What is two plus one? Reverse", "Count"]
SORTING = [[{"role": "user", "content": f"Sort {words}."}] for words in ("two one six", "nine four five")]
MEAN_GAP, MAX_GAP = (f"sampling/sampling_logp_difference/{name}" for name in ("mean", "max"))

# The model answers "Sorted: one two six." in English, which is read as a call of `check`, or else in French.
_CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% else %}{{ bos_token }}{{ m.content }}{% endif %}{% endfor %}"
)
_CALL = {"type": "function", "function": {"name": "check", "arguments": {"words": "{content}"}}}
_RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor_pattern": r"<s>[^.]*\.",
    "fields": {
        "tool_calls": {"open": "Sorted:", "close": ".", "repeats": True, "content": "text", "transform": _CALL},
        "content": {"close": "</s>", "content": "text"},
    },
}


def shared_server():
    """A fixture, as is `fresh_client`."""
    with serve(bundled.MODEL, "single", "--max-model-len", CONTEXT) as client:
        yield client


def fresh_client(server):
    """A new client of the module's engine, which is awake and has the bundled weights."""
    server.wake_up()
    server.push_weights(bundled.MODEL, version=0)
    with moiety.Client(server.address) as client:
        yield client


def build_trainer(folder, model=None, *, kind="GRPO", lora=True, prompts=PROMPTS, keywords=None, **fields):
    """A trainer whose rewards are arbitrary, so that every step changes its weights. `fields` go to its config."""
    ticks = itertools.count()
    settings = dict(max_steps=2, per_device_train_batch_size=16, num_generations=4, max_completion_length=12)
    settings |= dict(learning_rate=2e-2 if lora else 1e-3, use_cpu=True, bf16=False, gradient_checkpointing=False)
    settings |= dict(save_strategy="no", report_to="none", disable_tqdm=True, logging_steps=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundled.MODEL)
    tokenizer.chat_template, tokenizer.response_template = _CHAT_TEMPLATE, _RESPONSE_TEMPLATE
    targets = dict(target_modules=["o_proj"], target_parameters=["layers.2.mlp.experts.down_proj"])
    defaults = dict(
        model=model or load_model(bundled.MODEL),
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts]),
        peft_config=peft.LoraConfig(lora_alpha=64, **targets) if lora else None,
        reward_funcs=lambda completions, **_: [float(next(ticks) % 3) for _ in completions],
        args=getattr(trl, f"{kind}Config")(str(folder), **settings | fields),
    )
    return getattr(trl, f"{kind}Trainer")(**defaults | (keywords or {}))


def checking_tool(calls, reply="Reverse cat dog owl."):
    """A tool that records its arguments in `calls`."""

    def check(words: str) -> str:
        """Checks a sorted list.

        Args:
            words: The list.
        """
        calls.append(words)
        return reply

    return check


def logged(trainer, key):
    """A metric's value at each step."""
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_serves(engine, trainer, step):
    lora = isinstance(trainer.model, peft.PeftModel)
    samples = engine.generate(PROMPTS, adapter="policy" if lora else None, max_tokens=12, seed=0)
    assert {span.adapter if lora else span.base for sample in samples for span in sample.versions} == {step}
    columns = zip(*((sample.prompt_token_ids, sample.token_ids, sample.logprobs) for sample in samples), strict=True)
    rollout = dict(zip(("prompt_ids", "completion_ids", "logprobs"), columns, strict=True))
    assert moiety.trl.agreement(trainer.model, rollout).mean_gap < 1e-4
