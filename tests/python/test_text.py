import json
import shutil

import pytest
import transformers

import moiety
from moiety import bundled

TEMPLATE = """{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
{{ bos_token }} {%- generation %}{{ message | tojson }}{% endgeneration -%} {{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ mood }}:{% endif %}"""


@pytest.fixture
def folder(tmp_path):
    """The older layout, with the template and tokens as objects in tokenizer_config.json."""
    shutil.copy(bundled.MODEL / "tokenizer.json", tmp_path)
    tokens = {"bos_token": {"__type": "AddedToken", "content": "<s>", "special": True}, "eos_token": "</s>"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE, **tokens}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("text", ["Sort two one.", "", " naïve 你好 🙂\n\t<b>"])
def test_text_encodes_as_in_transformers_and_comes_back(text):
    tokenizer = moiety.Tokenizer(bundled.MODEL)
    ids = tokenizer.encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(bundled.MODEL).encode(text)
    assert tokenizer.decode(ids) == tokenizer.decode(ids, after=tokenizer.encode("🙂🙂🙂x")) == text


def test_chats_encode_as_in_transformers(folder):
    chat = [{"role": "system", "content": "é <b> {{ 1 }}"}, {"role": "user", "content": "Sort two one."}]
    for source in (folder, bundled.MODEL):
        theirs = transformers.AutoTokenizer.from_pretrained(source)
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, mood="calm")["input_ids"]
        assert moiety.Tokenizer(source).encode_chat(chat, mood="calm") == expected


def test_failures_name_their_cause(folder):
    with pytest.raises(moiety.Error, match="no tools here"):
        moiety.Tokenizer(folder).encode_chat([{"role": "tool", "content": ""}])
    with pytest.raises(moiety.Error, match="not valid Unicode"):
        moiety.Tokenizer(folder).encode("a\udc80")
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(moiety.Error, match="no chat template"):
        moiety.Tokenizer(folder).encode_chat([])
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(moiety.Error, match="tokenizer.json"):
        moiety.Tokenizer(folder)
    with pytest.raises(moiety.Error, match="neither a folder nor a hub id"):
        moiety.Tokenizer(folder / "absent")
