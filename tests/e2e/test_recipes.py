"""The recipes of docs/recipes.md, against transformers."""

import asyncio
import runpy
import statistics
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import moiety
from moiety import bundled
from rig.engine import serve

EXAMPLES = Path(__file__).parents[2] / "examples"
multi_turn, distillation = (
    SimpleNamespace(**runpy.run_path(EXAMPLES / f"{n}.py")) for n in ("multi_turn", "distillation")
)
# Like Qwen's, it has a system message and a newline after each end of turn.
TEMPLATE = (
    "<s>system\nBe brief.</s>\n{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def engine():
    with serve(bundled.MODEL) as client:
        yield client


@pytest.fixture
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(bundled.MODEL, dtype=torch.float32)


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(bundled.MODEL, chat_template=multi_turn.BUNDLED_TEMPLATE)


def test_an_episode_has_the_logprobs_of_one_forward_pass_and_reuses_its_cache(engine, model, tokenizer):
    episodes = [episode for episode, _ in asyncio.run(multi_turn.play_quizzes(engine.address, tokenizer, 8))]
    assert max(len(episode.turns) for episode in episodes) == 3
    for episode in episodes:
        ids = torch.tensor(episode.token_ids)
        with torch.no_grad():
            expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0].tolist()
        sampled = [i for i, logprob in enumerate(episode.logprobs) if logprob is not None]
        assert ids[sampled].tolist() == [token for turn in episode.turns for token in turn.token_ids]
        assert [episode.logprobs[i] for i in sampled] == pytest.approx([expected[i - 1] for i in sampled], abs=1e-3)
        for before, turn in zip(episode.turns, episode.turns[1:], strict=False):
            assert turn.cached_tokens >= len(before.prompt_token_ids + before.token_ids) - 16  # All but a page.


@pytest.mark.parametrize("end", ["</s>", ""], ids=["end token", "stop string"])
def test_turns_are_joined_as_the_chat_template_joins_them(tokenizer, end):
    tokenizer.chat_template = TEMPLATE
    chat = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "b."), ("tool", "c")]]
    ids = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    ids += tokenizer.encode("b." + end, add_special_tokens=False)
    ids += multi_turn.tokens_after_reply(tokenizer, ids[-1], chat[2:])
    assert ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def test_a_template_that_ends_a_reply_with_another_token_is_refused(tokenizer):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = TEMPLATE.replace("</s>", "<|end|>")
    with pytest.raises(ValueError, match="would end twice"):
        multi_turn.tokens_after_reply(tokenizer, tokenizer.eos_token_id, [{"role": "user", "content": "a"}])


def test_an_episode_ends_when_it_outgrows_the_context(engine, tokenizer):
    async def play():
        chat, flood = ([{"role": "user", "content": text}] for text in ("Sort two one six.", "six " * 600))
        async with moiety.AsyncClient(engine.address) as client:
            return await multi_turn.play(client, tokenizer, chat, lambda _: flood, max_tokens=64, temperature=0)

    assert [turn.finish_reason for turn in asyncio.run(play()).turns] == ["stop", "length"]


def test_the_student_learns_from_scores_that_are_pefts(engine, model, show):
    divergences, right = zip(*distillation.distil(engine, 12), strict=True)
    show(f"divergence {divergences[0]:.2f} to {divergences[-1]:.2f}; right {right[0]:.2f} to {right[-1]:.2f}")
    assert statistics.mean(divergences[-3:]) < divergences[0] / 3 and statistics.mean(right[-3:]) > right[0] + 0.2

    samples = engine.generate(["Sort two one six.", "Count from two to nine."], seed=0)
    expected = distillation.student_logprobs(peft.PeftModel.from_pretrained(model, bundled.FRENCH_ADAPTER), samples)
    ids, logprobs = distillation.teacher_choices(engine, samples, "teacher")
    for values in (expected.gather(-1, ids), expected.topk(distillation.ALTERNATIVES).values):
        torch.testing.assert_close(logprobs, values, atol=2e-3, rtol=0)
