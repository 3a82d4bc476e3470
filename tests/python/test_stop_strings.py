"""Stop strings, fed text and the engine's messages directly."""

import random

import pytest

import moiety
from moiety import bundled
from moiety.generation import Generation
from moiety.stop_strings import StopStrings
from moiety.v1 import engine_pb2

PROMPT = [1, 9, 8]


@pytest.fixture(scope="module")
def tokenizer():
    return moiety.Tokenizer(bundled.MODEL)


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_do_not_depend_on_the_chunks(include):
    rng = random.Random(2)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=20))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randint(0, 3))]
        expected = text
        if end := next((i for i in range(21) if text[:i].endswith(tuple(stops))), None):
            expected = text[: end if include else end - max(len(s) for s in stops if text[:end].endswith(s))]
        scanner, passed, at = StopStrings(stops, include=include), "", 0
        while at < len(text) and scanner.found is None:
            passed += scanner.add(text[at : (at := at + rng.randint(0, 4))])
            assert any(stop.startswith(scanner.held) for stop in [*stops, ""])
        assert passed + scanner.held == expected


def response(tokens, start, end):
    """Tokens [start, end) of a sample, in which every value names its position. The version changes every 3 tokens."""
    positions = range(start, end)
    output = engine_pb2.Output(
        token_ids=tokens[start:end],
        logprobs=positions,
        top_token_ids=[i for i in positions for _ in range(2)],
        top_logprobs=[i for i in positions for _ in range(2)],
        versions=[engine_pb2.VersionSpan(start=i, end=i + 1, base=i // 3, base_commit_id=7) for i in positions],
        routed_experts=range(start and len(PROMPT) + start - 1, len(PROMPT) + end - 1),
        finish_reason="length" * (end == len(tokens)),
    )
    return engine_pb2.GenerateResponse(outputs=[output], moe_layers=1, top_k=1)


@pytest.mark.parametrize("stream", [False, True])
def test_everything_is_cut_at_the_token_that_completes_the_string(tokenizer, stream):
    rng = random.Random(3)
    for _ in range(200):
        text = "".join(rng.choices([" one", " two", "é", "猫", "."], k=12))
        tokens = tokenizer.encode(text, add_special_tokens=False)
        texts = [tokenizer.decode(tokens[:i], after=PROMPT).rstrip("\ufffd") for i in range(len(tokens) + 1)]
        stop = text[(at := rng.randrange(len(text))) : at + rng.randint(1, 6)] + rng.choice(["", "", "", "x"])
        include, min_tokens = rng.random() < 0.5, rng.choice([0, 0, 4])
        at = text.find(stop, max(len(texts[min_tokens]) - len(stop) + 1, 0))
        length = len(tokens) if at < 0 else next(i for i, t in enumerate(texts) if len(t) >= at + len(stop))

        fields = dict(stop=stop, include_stop_str_in_output=include, min_tokens=min_tokens)
        fields |= dict(logprobs=2, return_routed_experts=True)
        call, updates, aborts = Generation([PROMPT], fields, lambda: tokenizer, stream=stream), [], []
        ends = [*sorted(rng.sample(range(1, len(tokens)), 4)), len(tokens)]
        for start, end in zip([0, *ends], ends, strict=False):
            updates += call.absorb(response(tokens, start, end))
            aborts += filter(None, [call.take_abort()])
            assert call.done == (end >= length)

        assert len(aborts) == (length <= ends[-2])
        for sample in call.samples() + updates[-1:]:
            assert (sample.finish_reason, sample.stop_reason) == (("length", None) if at < 0 else ("stop", stop))
            assert sample.text == (text if at < 0 else text[: at + include * len(stop)])
            assert (sample.token_ids, sample.logprobs) == (tokens[:length], list(range(length)))
            assert sample.top_token_ids == sample.top_logprobs == [[i, i] for i in range(length)]
            assert sample.routed_experts.ravel().tolist() == list(range(len(PROMPT) + length - 1))
            spans = [(span.start, span.end, span.base, span.base_commit_id) for span in sample.versions]
            assert spans == [(i, min(i + 3, length), i // 3, 7) for i in range(0, length, 3)]
        assert not stream or "".join(update.new_text for update in updates) == sample.text
        assert all(update.versions[-1].end == len(update.token_ids) for update in updates)


@pytest.mark.parametrize(("include", "text"), [(False, ""), (True, " three")])
def test_a_string_may_begin_in_the_resumed_tokens(tokenizer, include, text):
    earlier, rest = (tokenizer.encode(part, add_special_tokens=False) for part in (" one two", " three four"))
    fields = dict(stop="two three", include_stop_str_in_output=include, resumed_tokens=len(earlier))
    call = Generation([PROMPT + earlier], fields, lambda: tokenizer, stream=False)
    call.absorb(response(rest, 0, len(rest)))
    [sample] = call.samples()
    assert (sample.text, tokenizer.decode(sample.token_ids, after=earlier)) == (text, " three")
