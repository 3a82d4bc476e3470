"""Released weights: the engine matches transformers, and writes sensible text."""

import pytest
import transformers

import moiety
from moiety.hub import model_folder
from rig.engine import serve
from rig.models import load_model
from rig.oracle import assert_agrees

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = {"What is the capital of France?": "Paris", "Which planet is closest to the Sun?": "Mercury"}


@pytest.mark.released
def test_granite_matches_transformers_and_knows_things(device, show):
    try:
        folder = model_folder(MODEL)
    except moiety.Error:
        pytest.skip(f"{MODEL} cannot be downloaded")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    fields = dict(temperature=0, max_tokens=16, prompt_logprobs=0)

    with serve(folder, "ep2-alltoall", "--max-model-len", 512, "--max-loras", 0, device=device) as engine:
        prompts = [engine.tokenizer.encode_chat(chat) for chat in chats]
        samples = engine.generate(prompts, **fields)
        texts = [engine.tokenizer.decode(sample.token_ids) for sample in samples]

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert prompts == tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert all(answer in text for answer, text in zip(QUESTIONS.values(), texts, strict=True)), texts
    requests = [dict(fields, prompt_token_ids=prompt) for prompt in prompts]
    errors = assert_agrees(lambda _, dtype: load_model(folder, dtype), requests, samples, device)
    show(f"{texts}; {errors}")
