"""`moiety.trl.attach`: the importance-sampling correction, tools, environments, RLOO and the config's settings."""

import math
import socket
from unittest import mock

import pytest
import torch
import transformers

import moiety.trl
from moiety import bundled
from rig.engine import serve
from rig.models import load_model
from test_push_group import run_trainers

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

import trl_tools  # noqa: E402
from trl_tools import CONTEXT, MAX_GAP, MEAN_GAP, PROMPTS, SORTING, assert_serves, build_trainer, checking_tool, logged  # noqa: E402

server = pytest.fixture(trl_tools.shared_server, scope="module", name="server")
engine = pytest.fixture(trl_tools.fresh_client, name="engine")

EOS = 2


def tool_trainer(folder, tool, keywords=None, **fields):
    fields = dict(max_completion_length=40, learning_rate=1e-3) | fields
    return build_trainer(folder, prompts=SORTING * 2, keywords=dict(tools=[tool]) | (keywords or {}), **fields)


def recorder(rows, column="completion_ids"):
    """Keywords for a trainer whose reward function adds a column of its batches to `rows`."""

    def reward(**columns):
        rows.extend(columns[column])
        return [float(row % 3) for row in range(len(columns[column]))]

    return dict(reward_funcs=reward)


def test_grpo_calls_tools_with_the_correction_on(engine, tmp_path, show):
    calls, episodes = [], []
    trainer = tool_trainer(tmp_path, checking_tool(calls), recorder(episodes, "completions"), max_steps=3)
    moiety.trl.attach(trainer, engine).train()

    assert {"one two six", "four five nine"} <= set(calls)
    roles = {tuple(message["role"] for message in episode) for episode in episodes}
    assert {("assistant",), ("assistant", "tool", "assistant")} <= roles
    assert logged(trainer, "tools/failure_frequency") == [0, 0, 0] and min(logged(trainer, "grad_norm")) > 0
    show(
        f"{len(calls)} tool calls; gaps: mean {max(logged(trainer, MEAN_GAP)):.1e}, {max(logged(trainer, MAX_GAP)):.1e}"
    )
    assert len(logged(trainer, MAX_GAP)) == 3 and max(logged(trainer, MAX_GAP)) < 1e-3
    assert logged(trainer, "sampling/importance_sampling_ratio/mean") == pytest.approx([1] * 3, abs=1e-3)
    assert engine.status().base_version == 0  # Nothing was merged.
    assert_serves(engine, trainer, step=3)


def test_the_correction_weighs_by_the_gap_to_an_engine_that_differs(engine, tmp_path):
    engine.push_weights({"model.norm.weight": load_model(bundled.MODEL).model.norm.weight * 0.7}, partial=True)
    norms = []
    for correction in (False, True):
        trainer = build_trainer(tmp_path, max_steps=1, vllm_importance_sampling_correction=correction)
        moiety.trl.attach(trainer, engine, allow_mismatch=True).train()
        norms += logged(trainer, "grad_norm")
    assert logged(trainer, MEAN_GAP)[0] > 0.05 and logged(trainer, "sampling/importance_sampling_ratio/min")[0] < 0.9
    assert norms[0] != pytest.approx(norms[1], rel=0.01)


def test_an_environment_gives_prompts_tools_and_rewards(engine, tmp_path):
    calls = []

    class Sorting:
        def reset(self, **_):
            self.right = False
            return "Sort two one six."

        def check(self, words: str) -> str:
            """Checks a sorted list.

            Args:
                words: The list.
            """
            calls.append(words)
            self.right = words == "one two six"
            return "Count from one to three."

        def get_reward(self):
            return float(self.right)

    keywords = dict(environment_factory=Sorting, train_dataset=None, reward_funcs=None)
    trainer = build_trainer(tmp_path, keywords=keywords, lora=False, max_completion_length=40, learning_rate=1e-5)
    moiety.trl.attach(trainer, engine).train()
    assert 16 * sum(logged(trainer, "rewards/Sorting/mean")) == calls.count("one two six") > 0
    assert max(logged(trainer, MAX_GAP)) < 1e-3
    assert_serves(engine, trainer, step=2)


def test_a_tool_result_that_fills_the_engines_context_ends_its_episode(engine, tmp_path):
    calls, rows = [], []
    tool = checking_tool(calls, "Count" + " one" * CONTEXT)
    trainer = tool_trainer(tmp_path, tool, recorder(rows), max_completion_length=2 * CONTEXT, max_steps=1)
    moiety.trl.attach(trainer, engine).train()
    assert calls and sum(len(row) > CONTEXT and row[-1] != EOS for row in rows) == len(calls)
    assert logged(trainer, MAX_GAP)[0] < 1e-3 and logged(trainer, "grad_norm")[0] > 0


@pytest.mark.parametrize("lora", [True, False])
def test_rloo_trains(lora, engine, tmp_path):
    rows, generated = [], engine.status().generated_tokens
    trainer = build_trainer(tmp_path, kind="RLOO", lora=lora, keywords=recorder(rows))
    moiety.trl.attach(trainer, engine).train()
    assert engine.status().generated_tokens - generated == sum(map(len, rows))
    assert min(logged(trainer, "grad_norm")) > 0
    assert_serves(engine, trainer, step=2)


def test_a_prompt_without_room_does_not_overflow_rloos_ratio(engine, tmp_path):
    """At this temperature, the end token that stands in for its sample has a log-probability far below -88."""
    prompts = ["Count" + " one" * CONTEXT, *PROMPTS[:3]]
    trainer = build_trainer(
        tmp_path, kind="RLOO", prompts=prompts, temperature=0.01, max_steps=1, logging_nan_inf_filter=False
    )
    assert math.isfinite(moiety.trl.attach(trainer, engine).train().training_loss)


def test_evaluation_uses_weights_that_changed_without_a_step(engine, tmp_path):
    data = datasets.Dataset.from_list([{"prompt": PROMPTS[0]}])
    trainer = build_trainer(tmp_path, lora=False, keywords=dict(eval_dataset=data), per_device_eval_batch_size=4)
    moiety.trl.attach(trainer, engine)
    for _ in range(2):
        trainer.evaluate()
        assert logged(trainer, f"eval_{MAX_GAP}")[-1] < 1e-3
        trainer.model.model.norm.weight.data *= 0.5


def test_the_engine_sleeps_while_the_trainer_learns(engine, tmp_path):
    asleep, calls = [], []
    trainer = moiety.trl.attach(tool_trainer(tmp_path, checking_tool(calls), vllm_enable_sleep_mode=True), engine)
    trainer.create_optimizer().register_step_pre_hook(lambda *_: asleep.append(set(engine.status().asleep)))
    trainer.train()
    assert calls and asleep == [{"weights", "kv_cache"}] * 2
    assert_serves(engine, trainer, step=2)


def test_two_trainer_processes(engine, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run_trainers("trl_trainer.py", 2, str(port), engine.address, tmp_path)


def test_a_second_attach_moves_the_trainer_to_a_pool(engine, tmp_path):
    calls, generated = [], engine.status().generated_tokens
    trainer = moiety.trl.attach(tool_trainer(tmp_path, checking_tool(calls)), engine, adapter="first")
    with (
        serve(bundled.MODEL, "single", "--max-model-len", CONTEXT) as other,
        serve(bundled.MODEL, "single", "--max-model-len", CONTEXT) as third,
        moiety.Pool([other.address, third.address]) as pool,
    ):
        moiety.trl.attach(trainer, pool).train()
        assert calls and max(logged(trainer, MAX_GAP)) < 1e-3
        for member in (other, third):
            assert member.status().generated_tokens > 0
            assert_serves(member, trainer, step=2)
    assert engine.status().generated_tokens == generated
    assert "first" not in [adapter.name for adapter in engine.list_adapters()]


def completions(folder, engine, **fields):
    """Those of one step, for one prompt. The mismatch metric must stay small, whatever shapes the sampling."""
    rows = []
    trainer = build_trainer(folder, prompts=["Sort two one six."] * 4, keywords=recorder(rows), max_steps=1, **fields)
    moiety.trl.attach(trainer, engine).train()
    assert logged(trainer, MAX_GAP)[0] < 1e-3
    return [tuple(row) for row in rows]


def test_sampling_settings_are_honoured(engine, tmp_path):
    hot = completions(tmp_path, engine, temperature=5.0)
    assert len(set(hot)) == 16 and max(map(len, hot)) == 12
    assert (
        completions(tmp_path, engine, temperature=5.0) == hot != completions(tmp_path, engine, temperature=5.0, seed=1)
    )
    [best] = set(completions(tmp_path, engine, generation_kwargs=dict(temperature=0)))
    for truncation in (dict(top_k=1), dict(top_p=1e-6), dict(min_p=1.0)):
        assert set(completions(tmp_path, engine, temperature=5.0, **truncation)) == {best}
    assert best not in completions(tmp_path, engine, top_k=1, repetition_penalty=100.0)


def test_with_top_k_the_trainer_normalises_over_the_tokens_that_could_be_drawn(engine, tmp_path, caplog):
    calls, batches = [], []
    sampling = dict(temperature=1.5, top_k=6, top_p=0.999)
    prompts = [*SORTING, [{"role": "user", "content": "six " * CONTEXT}], SORTING[0]]
    trainer = tool_trainer(tmp_path, checking_tool(calls), max_steps=1, **sampling)
    trainer.train_dataset = datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts])
    roll_out = moiety.trl.attach(trainer, engine)._generate_and_score_completions
    trainer._generate_and_score_completions = lambda inputs: batches.append(roll_out(inputs)) or batches[-1]
    trainer.train()
    assert calls and logged(trainer, MAX_GAP)[0] < 1e-3 and 0 < logged(trainer, "grad_norm")[0] < math.inf

    [batch], model, sizes = batches, load_model(bundled.MODEL), set()
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(1.5),
            transformers.TopKLogitsWarper(6),
            transformers.TopPLogitsWarper(0.999),
        ]
    )
    for row, sampled in enumerate((batch["completion_mask"] * batch["tool_mask"]).bool()):
        prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()]
        with torch.no_grad():
            logits = model(torch.cat([prompt, batch["completion_ids"][row]])[None]).logits[0, len(prompt) - 1 : -1]
        for kept, mask in zip(warpers(None, logits)[sampled], batch["sampling_mask"][row][sampled], strict=True):
            assert sorted(mask[mask >= 0].tolist()) == kept.isfinite().nonzero()[:, 0].tolist()
            sizes.add(int(kept.isfinite().sum()))
    assert len(sizes) > 1 and "sampling masks" not in caplog.text

    for fields, need in (dict(top_p=0.9), "a top_k from 1 to 127"), (dict(top_k=5, repetition_penalty=2), "no repet"):
        moiety.trl.attach(build_trainer(tmp_path, **fields), engine)
        assert f"sampling masks need {need}" in caplog.text


def test_generation_kwargs_are_honoured(engine, tmp_path):
    def only(**fields):
        [row] = set(completions(tmp_path, engine, top_k=1, generation_kwargs=fields))
        return row

    best = only(stop_token_ids=[0])
    assert best[-1] == EOS and len(best) < 12
    assert only(stop_token_ids=[best[2]]) == best[:3]
    assert engine.tokenizer.decode(only(stop=[" two"])) == "Sorted: one two"
    assert len(only(ignore_eos=True)) == 12
    assert EOS not in only(min_tokens=12)
    assert only(logit_bias={7: 100}, presence_penalty=0.5, max_tokens=3) == (7, 7, 7)


@pytest.mark.parametrize(
    "fields, message",
    [
        (dict(generation_kwargs={"seed": 1}), "cannot set 'seed'"),
        (dict(generation_kwargs={"max_new_tokens": 4}), "unknown request field 'max_new_tokens'"),
        (dict(generation_kwargs={"structured_outputs": {"regex": "a"}}), "'structured_outputs'"),
        (dict(generation_kwargs={"stop_token_ids": 5}), "stop_token_ids in generation_kwargs must be a list"),
        (dict(generation_kwargs={"ignore_eos": "no"}), "ignore_eos in generation_kwargs must be True or False"),
        (dict(generation_kwargs={"max_tokens": 0, "prompt_logprobs": 0}), "nothing to train on"),
        (dict(vllm_structured_outputs_regex="a"), "vllm_structured_outputs_regex"),
        (dict(vllm_max_model_length=4096), f"vllm_max_model_length is 4096, but the engine's context is {CONTEXT}"),
        (dict(loss_type="vespo"), "vllm_importance_sampling_mode"),
        (dict(keywords=dict(rollout_func=print)), "rollout_func"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_by_name(fields, message, engine, tmp_path):
    trainer = build_trainer(tmp_path, **fields)
    with pytest.raises(moiety.Error, match=message):
        moiety.trl.attach(trainer, engine)
    assert not trainer.use_vllm


def test_other_releases_trainers_and_inputs_are_refused(engine, tmp_path):
    trainer = build_trainer(tmp_path)
    for version in ("1.19.1", "1.21.0", "1.200.0"):
        with mock.patch.object(trl, "__version__", version), pytest.raises(moiety.Error, match=f"but TRL {version}"):
            moiety.trl.attach(trainer, engine)
    with pytest.raises(moiety.Error, match="or an RLOOTrainer, not Client"):
        moiety.trl.attach(engine, trainer)
    with pytest.raises(moiety.Error, match="or a moiety.Pool, not str"):
        moiety.trl.attach(trainer, engine.address)
    with mock.patch.object(trainer.args, "use_vllm", True), pytest.raises(moiety.Error, match="use_vllm"):
        moiety.trl.attach(trainer, engine)
    with pytest.raises(moiety.Error, match="image"):
        moiety.trl.attach(trainer, engine).vllm_generation.generate([[1]], [[torch.zeros(3, 8, 8)]], 1)
    keywords = dict(rollout_func=moiety.trl.rollout_func(engine))
    with pytest.raises(moiety.Error, match="use moiety.trl.attach"):
        tool_trainer(tmp_path, checking_tool([]), keywords).train()
