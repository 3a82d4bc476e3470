"""`moiety.Tokenizer` against transformers, on folders in the layouts that released models have."""

import json
import random
import shutil
import subprocess
import sys

import pytest
import tokenizers
import transformers

import moiety
from moiety import bundled

TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
{{ bos_token }} {%- generation %}{{ message.role | tojson }}{{ message.content }}{% endgeneration -%} {{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ mood }}:{% endif %}"""
CHAT = [{"role": "user", "content": "Sort two one."}]
WORDS = [*"ab .\n\té你🙂", " two", "Sort", "12345", "<think>", "<|end|>", "</s>", "<b>", "{{ 1 }}"]


def write(folder, name, value):
    (folder / name).write_text(json.dumps(value))


def configure(folder, **values):
    write(folder, "tokenizer_config.json", json.loads((folder / "tokenizer_config.json").read_text()) | values)


@pytest.fixture
def folder(tmp_path):
    """The older layout, with the template and tokens as objects in tokenizer_config.json."""
    shutil.copy(bundled.MODEL / "tokenizer.json", tmp_path)
    tokens = {"bos_token": {"__type": "AddedToken", "content": "<s>", "special": True}, "eos_token": "</s>"}
    write(tmp_path, "tokenizer_config.json", dict(tokenizer_class="PreTrainedTokenizerFast", chat_template=TEMPLATE))
    configure(tmp_path, **tokens)
    return tmp_path


def token_only_in_the_config(folder):
    configure(folder, added_tokens_decoder={"563": {"content": "<think>", "special": False, "normalized": False}})


def special_tokens_map(folder):
    write(folder, "tokenizer_config.json", dict(tokenizer_class="PreTrainedTokenizerFast", chat_template=TEMPLATE))
    write(folder, "special_tokens_map.json", {"bos_token": "<s>", "eos_token": "<|end|>"})


def class_with_its_own_pipeline(folder):
    configure(folder, tokenizer_class="Qwen2Tokenizer")


def vocabulary_and_merges(folder):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    configure(folder, tokenizer_class="GPT2Tokenizer")


def saved_truncation_and_padding(folder):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=64)
    saved.save(str(folder / "tokenizer.json"))


def named_templates(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("With tools: " + TEMPLATE)


def assert_as_in_transformers(source, rng, rounds):
    ours, theirs = moiety.Tokenizer(source), transformers.AutoTokenizer.from_pretrained(source)
    assert ours.stop_token_ids == [theirs.eos_token_id]
    tool = {"type": "function", "function": {"name": "é<b>", "description": "", "parameters": {}}}
    for _ in range(rounds):
        text, reply = ("".join(rng.choices(WORDS, k=rng.randint(0, 12))) for _ in range(2))
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
        chat, options = [{"role": "user", "content": text}], dict(mood="calm", tools=rng.choice([None, [tool]]))
        wanted = theirs.apply_chat_template(chat, add_generation_prompt=True, **options)["input_ids"]
        assert ours.encode_chat(chat, **options) == wanted
        chat.append({"role": "assistant", "content": f"So {reply}:"})
        wanted = theirs.apply_chat_template(chat, continue_final_message=True, **options)["input_ids"]
        assert ours.encode_chat(chat, continue_final_message=True, **options) == wanted
        assert ours.decode(wanted, skip_special_tokens=False).endswith(":")


@pytest.mark.parametrize(
    "layout",
    [
        token_only_in_the_config,
        special_tokens_map,
        class_with_its_own_pipeline,
        vocabulary_and_merges,
        saved_truncation_and_padding,
        named_templates,
    ],
)
def test_text_and_chats_encode_as_in_transformers(folder, layout):
    layout(folder)
    assert_as_in_transformers(folder, random.Random(0), rounds=30)


@pytest.mark.released
@pytest.mark.parametrize("model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_released_tokenizers_encode_as_in_transformers(model):
    assert_as_in_transformers(model, random.Random(0), rounds=30)


@pytest.mark.parametrize("text", ["Sort two one.", "", " naïve 你好 🙂\n\t<b>"])
def test_text_comes_back_after_any_prompt(text):
    tokenizer = moiety.Tokenizer(bundled.MODEL)
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == tokenizer.decode(ids, after=tokenizer.encode("🙂🙂🙂x")) == text


@pytest.mark.parametrize("added", ["<s>", "<pad> <s>", ""])
def test_text_that_starts_with_its_bos_gets_no_second_one(folder, added):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*added.split(), "$A"], special_tokens=[("<pad>", 0), ("<s>", 1)]
    )
    saved.save(str(folder / "tokenizer.json"))
    tokenizer, start = moiety.Tokenizer(folder), added.replace(" ", "")
    prefix = [saved.token_to_id(token) for token in added.split()]
    words = tokenizer.encode("Sort two", add_special_tokens=False)
    assert tokenizer.encode("Sort two") == tokenizer.encode(start + "Sort two") == prefix + words
    assert tokenizer.encode("") == tokenizer.encode(start) == prefix
    # Every BOS that the text spells out stays.
    assert tokenizer.encode(start + "<s>Sort two<s>") == [*prefix, 1, *words, 1]
    assert tokenizer.encode(start * 2, add_special_tokens=False) == prefix * 2


def test_a_folders_code_never_runs_but_a_loaded_tokenizer_is_taken(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    configure(folder, tokenizer_class="Custom", auto_map={"AutoTokenizer": ["custom.Custom", None]})
    with pytest.raises(moiety.Error, match="never runs.*pass that object"):
        moiety.Tokenizer(folder)
    assert not (folder / "ran").exists()
    theirs.add_tokens(["<think>"])
    assert moiety.Client(tokenizer=theirs).tokenizer.encode("<think>") == [1, len(theirs) - 1]


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "deepseek_v3", "granitemoe", "unheard_of"])
def test_a_folder_without_a_vocabulary_is_refused(tmp_path, model_type):
    write(tmp_path, "config.json", {"model_type": model_type})
    with pytest.raises(moiety.Error, match="pass token ids"):
        moiety.Tokenizer(tmp_path)


def test_failures_name_their_cause(folder):
    tokenizer = moiety.Tokenizer(folder)
    for cause, call in [
        ("no tools here", lambda: tokenizer.encode_chat([{"role": "tool", "content": ""}])),
        ("not valid Unicode", lambda: tokenizer.encode("a\udc80")),
        ("not valid Unicode", lambda: tokenizer.encode_chat([{"role": "user", "content": "a\udc80"}])),
        ("one conversation", lambda: tokenizer.encode_chat([CHAT, CHAT])),
        ("truncation cannot be set", lambda: tokenizer.encode_chat(CHAT, truncation=True)),
        ("or a transformers tokenizer, not a list", lambda: moiety.Tokenizer([folder])),
        ("neither a folder nor a hub id", lambda: moiety.Tokenizer(folder / "absent")),
    ]:
        with pytest.raises(moiety.Error, match=cause):
            call()
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(moiety.Error, match="no chat template"):
        moiety.Tokenizer(folder).encode_chat(CHAT)
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(moiety.Error, match="cannot load the tokenizer"):
        moiety.Tokenizer(folder)


def test_transformers_loads_late_and_works_quietly_without_pytorch():
    program = f"""
import sys
sys.path[:] = {sys.path!r}
sys.modules["torch"] = None  # As if it were not installed.
import moiety, moiety.bundled
assert "transformers" not in sys.modules
print(moiety.Tokenizer(moiety.bundled.MODEL).encode_chat({CHAT!r}))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", f"{moiety.Tokenizer(bundled.MODEL).encode_chat(CHAT)}\n")
