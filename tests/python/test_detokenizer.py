import random

import pytest
import tokenizers
from tokenizers import decoders

from moiety import Tokenizer, bundled
from moiety.detokenizer import Detokenizer


@pytest.fixture(params=["byte-level", "byte-fallback"])
def tokenizer(request, tmp_path):
    """The second is SentencePiece's kind: it drops a first space, and spoils a whole run of bytes if one is bad."""
    if request.param == "byte-level":
        return Tokenizer(bundled.MODEL)
    pieces = ["<pad>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    made = tokenizers.Tokenizer(model)
    made.add_special_tokens(pieces[:3])
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    made.save(str(tmp_path / "tokenizer.json"))
    return Tokenizer(tmp_path)


def streamed(tokenizer, ids, skip=True, after=()):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip, after=after)
    return "".join(map(detokenizer.add, ids)) + detokenizer.finish()


@pytest.mark.parametrize("skip", [True, False])
def test_pieces_add_up_to_the_text_after_any_prompt(tokenizer, skip):
    rng = random.Random(0)
    for _ in range(300):
        ids = tokenizer.encode("".join(rng.choices([*"ab  \né你好🙂", " a", " two", "</s>"], k=rng.randint(1, 20))))
        cut = rng.randint(0, len(ids))
        whole, prompt = (tokenizer.decode(part, skip_special_tokens=skip) for part in (ids, ids[:cut]))
        assert streamed(tokenizer, ids, skip) == whole
        if "\ufffd" not in prompt and prompt:
            assert prompt + streamed(tokenizer, ids[cut:], skip, after=ids[:cut]) == whole


def test_bytes_that_are_no_text_decode_as_they_do_at_once():
    tokenizer, rng = Tokenizer(bundled.MODEL), random.Random(1)
    broken = [token for token in range(576) if tokenizer.decode([token]) == "\ufffd"]
    for pool in [range(576), broken, broken[:1], broken[-1:]] * 20:
        ids = rng.choices(pool, k=rng.randint(1, 300))
        assert streamed(tokenizer, ids) == tokenizer.decode(ids)
