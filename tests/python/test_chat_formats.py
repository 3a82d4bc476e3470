"""Tool calls and reasoning in the gateway, under released models' chat templates, which TRL's package has copies of.

The chat template writes a reply, and the gateway must read back the message that went in. No engine runs.
"""

import functools
import importlib.util
import json
import random
import re
from pathlib import Path

import pytest
import transformers

import moiety
from moiety import bundled
from moiety.v1 import engine_pb2

pytest.importorskip("pydantic")
if (TRL := importlib.util.find_spec("trl")) is None:
    pytest.skip("needs trl", allow_module_level=True)

from moiety.gateway import body, schema  # noqa: E402
from moiety.gateway.errors import ApiError  # noqa: E402
from moiety.gateway.job import Job  # noqa: E402
from moiety.gateway.replies import Replies  # noqa: E402

END = 2  # The bundled tokenizer's end token.
SPECIAL = r"<\|\w+\|>|<｜[\w▁]+｜>"
QUESTION = [{"role": "user", "content": "What does <think> mean?"}]
PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "Text."},
        "count": {"type": "integer", "description": "A number."},
        "flag": {"type": "boolean", "description": "A switch."},
        "place": {"$ref": "#/$defs/Place"},
    },
    "$defs": {"Place": {"type": "object"}},
}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs.", "parameters": PARAMETERS}}]
HERMES_CALL = '<tool_call>\n{"name": "run", "arguments": {"count": 1}}\n</tool_call>'


@functools.cache
def tokenizer_of(name, before="", response_template="null"):
    """The bundled tokenizer, with a released chat template and with special tokens for that template's tags."""
    source = before + (Path(TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundled.MODEL)
    tokenizer.add_tokens(sorted({*re.findall(SPECIAL, source), "<|constrain|>"}), special_tokens=True)
    tokenizer.chat_template, tokenizer.response_template = source, json.loads(response_template)
    return moiety.Tokenizer(tokenizer)


def job_of(tokenizer, **fields):
    request = body.parse(schema.ChatRequest, json.dumps(dict(model="m", messages=QUESTION) | fields).encode())
    return Job(request, None, tokenizer, engine_pb2.StatusResponse(max_model_len=2**16, vocab_size=1000))


def prompt_of(tokenizer, **fields):
    return tokenizer.decode(job_of(tokenizer, **fields).prompts[0].token_ids, skip_special_tokens=False)


def read(tokenizer, text, finish_reason="stop", **fields):
    """The content, reasoning, calls and finish reason of a reply with this text, which streaming must not change."""
    tokens = tokenizer.encode(text, add_special_tokens=False) + [END] * (finish_reason == "stop")
    results = []
    for step in (len(tokens), 1, 3):
        job = job_of(tokenizer, stream=step < len(tokens), **fields)
        [choice], replies, chunks = job.choices, Replies(job), []
        for start in range(0, len(tokens), step):
            new = tokens[start : start + step]
            output = engine_pb2.Output(token_ids=new, logprobs=[0] * len(new))
            output.versions.add(start=start, end=start + len(new))
            output.finish_reason = finish_reason if start + step >= len(tokens) else ""
            updates = job.generation.absorb(engine_pb2.GenerateResponse(outputs=[output]))
            for sample in updates if job.request.stream else job.generation.samples():
                choice.advance(sample)
                chunks += replies.chunk([choice.take()])["choices"]
        parts = [chunk.get("delta") or chunk["message"] for chunk in chunks]
        content, reasoning = ("".join(part.get(key) or "" for part in parts) for key in ("content", "reasoning"))
        functions = [call["function"] for part in parts for call in part.get("tool_calls", ())]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        results.append((content, reasoning, calls, chunks[-1]["finish_reason"]))
    assert results[1:] == results[:-1]
    return results[0]


def random_text(rng):
    words = ["one", "é", "日本", "<", "<b>", "<s", '"', "\\", "{", "}", "\n", "\n  ", " to", "<tool", "7", " "]
    return "a" + "".join(rng.choices(words, k=rng.randrange(8))) + "z"


def random_arguments(rng):
    code = rng.choice(["7", "true", "  indented\n", "", random_text(rng)])
    arguments = {"code": code, "count": rng.randrange(-9, 9), "flag": rng.random() < 0.5, "place": {"at": [1.5, code]}}
    return {name: value for name, value in arguments.items() if rng.random() < 0.7}


def calling(arguments, **fields):
    functions = [{"name": "run", "arguments": json.dumps(each)} for each in arguments]
    calls = [{"id": f"id{i}", "type": "function", "function": function} for i, function in enumerate(functions)]
    return {"role": "assistant", "tool_calls": calls, **fields}


SHOW_TOOLS = "{{ tools | tojson }}"  # DeepSeek-V3's templates write calls, but leave it to the user to list the tools.


@pytest.mark.parametrize(
    ("name", "before", "most_calls", "has"),
    [
        ("qwen2_5", "", 3, "content"),
        ("qwen3", "", 3, "content reasoning"),
        ("qwen3_thinking_2507", "", 3, "content reasoning"),
        ("qwen3_coder", "", 3, "content"),
        ("qwen3_5_think", "", 3, "content reasoning"),
        ("glm4moe", "", 3, "content reasoning"),
        ("glm5", "", 3, "content reasoning"),
        ("gptoss", "", 1, "reasoning"),
        ("llama3_1", "", 1, ""),
        ("deepseekv3_v4", SHOW_TOOLS, 3, "content"),
        ("deepseekv3_v5", SHOW_TOOLS, 3, "content"),
        ("deepseekv4_1_flash", "", 3, "content reasoning"),
    ],
)
def test_a_reply_that_the_template_wrote_is_read_back(name, before, most_calls, has):
    tokenizer, rng = tokenizer_of(name, before), random.Random(name)
    prompt = prompt_of(tokenizer, tools=TOOLS)
    for count in [0, 1, most_calls] * 3:
        content = random_text(rng) if "content" in has or not count else ""
        reasoning = random_text(rng) if "reasoning" in has else ""
        arguments = [random_arguments(rng) for _ in range(count)]
        message = calling(arguments, content=content or None, reasoning=reasoning)
        whole = prompt_of(tokenizer, messages=[*QUESTION, message], tools=TOOLS, add_generation_prompt=False)
        assert whole.startswith(prompt)
        text = re.sub(r"(<\|(im_end|eot_id|return|call)\|>|<｜end▁of▁sentence｜>)?\s*$", "", whole[len(prompt) :])
        expected = content, reasoning, [("run", each) for each in arguments], "tool_calls" if count else "stop"
        assert read(tokenizer, text, tools=TOOLS) == expected, text


def test_gpt_oss_is_read_as_the_model_writes_it():
    """It names the recipient after the channel, unlike its template, and may speak to the user before a call."""
    tokenizer, start = tokenizer_of("gptoss"), "<|end|><|start|>assistant<|channel|>"
    text = f"<|channel|>analysis<|message|>Hm.{start}commentary<|message|>Wait.{start}commentary to="
    call = 'functions.run <|constrain|>json<|message|>{"count":2}'
    assert read(tokenizer, text + call, tools=TOOLS) == ("Wait.", "Hm.", [("run", {"count": 2})], "tool_calls")
    assert "print(1)" in read(tokenizer, text + "python<|message|>print(1)", tools=TOOLS)[0]
    assert tokenizer.encode("<|call|>")[-1] in job_of(tokenizer).generation.request.stop_token_ids
    assert read(tokenizer, text, "length", skip_special_tokens=False)[:2] == (text, "")
    assert read(tokenizer, "<|channel|>final<|message|>a<pad>b")[0] == "ab"

    history = [*QUESTION, calling([{}], content="Wait.", reasoning_content="Hm."), {"role": "tool", "content": "4"}]
    bare = [{"type": "function", "function": {"name": "run"}}]
    prompt = prompt_of(tokenizer, messages=history, tools=bare, reasoning_effort="low")
    assert "Reasoning: low" in prompt and "Hm.\n\nWait.<|end|>" in prompt and "type run = " in prompt


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"count": }}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"count": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"code": "\\ud800"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "run", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "run", "parameters": {"count": 1}}</tool_call>'),
        ("qwen3", HERMES_CALL + '\n<tool_call>{"arguments": {}}</tool_call>'),
        ("qwen3", HERMES_CALL + "\n<tool_call>[]</tool_call>"),
        ("qwen3", "<tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=run>\n<parameter=count>\n1\n</function>\n</tool_call>"),
    ],
)
def test_a_malformed_call_stays_in_the_content(name, text):
    assert read(tokenizer_of(name), "So:\n" + text, tools=TOOLS) == ("So:\n" + text, "", [], "stop")


def test_a_call_that_is_cut_short_stays_in_the_content():
    tokenizer, text = tokenizer_of("qwen3_coder"), "<tool_call>\n<function=run>\n<parameter=count>\n1\n</parameter>"
    for finish_reason in ("length", "abort"):
        assert read(tokenizer, text, finish_reason, tools=TOOLS) == (text, "", [], finish_reason)
    assert read(tokenizer, text + "STOP", tools=TOOLS, stop="STOP") == (text, "", [], "stop")


def test_the_request_says_which_calls_are_returned():
    tokenizer, text = tokenizer_of("qwen3"), f"<think>\nOr {HERMES_CALL}?\n</think>\n\n{HERMES_CALL}\n{HERMES_CALL}"
    reasoning, call = f"Or {HERMES_CALL}?", ("run", {"count": 1})
    assert read(tokenizer, text + "\nDone.", tools=TOOLS) == ("Done.", reasoning, [call, call], "tool_calls")
    assert read(tokenizer, text, tools=TOOLS, parallel_tool_calls=False)[2] == [call]
    for fields in ({}, dict(tools=TOOLS, tool_choice="none")):
        assert read(tokenizer, text, **fields) == (f"{HERMES_CALL}\n{HERMES_CALL}", reasoning, [], "stop")
    assert prompt_of(tokenizer, tools=TOOLS, tool_choice="none") == prompt_of(tokenizer, tools=TOOLS)


def test_the_prompt_says_whether_a_reply_starts_with_reasoning():
    off = dict(chat_template_kwargs={"enable_thinking": False})
    for name in ("glm5", "qwen3_5_think", "deepseek_r1_distill"):
        assert read(tokenizer_of(name), "Hm, so", "length")[:2] == ("", "Hm, so")
        assert read(tokenizer_of(name), "Hm.</think>  Yes <think>.")[:2] == ("  Yes <think>.", "Hm.")
    for name in ("glm5", "qwen3", "qwen3_5_think"):
        assert read(tokenizer_of(name), "Yes.", **off)[:2] == ("Yes.", "")
    assert read(tokenizer_of("qwen3"), "\nIt opens with <think>.\n")[:2] == ("\nIt opens with <think>.\n", "")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "llama3_1"])
@pytest.mark.parametrize("start", ["It means", "It means:\n", "It means <"])
def test_a_continued_message_gives_only_what_is_new(name, start):
    tokenizer, messages = tokenizer_of(name), [*QUESTION, {"role": "assistant", "content": start}]
    fields = dict(messages=messages, tools=TOOLS, continue_final_message=True)
    assert prompt_of(tokenizer, **fields) == tokenizer.backend.apply_chat_template(
        messages, tools=TOOLS, continue_final_message=True, tokenize=False
    )
    assert read(tokenizer, " this.", **fields) == (" this.", "", [], "stop")


def test_history_gives_the_prompt_that_transformers_gives_with_results_in_the_order_of_the_calls():
    tokenizer, arguments = tokenizer_of("qwen3"), [{"code": "é"}, {"count": 2}]
    results = [{"role": "tool", "tool_call_id": f"id{i}", "content": f"result {i}"} for i in range(2)]
    calls = [{"type": "function", "function": {"name": "run", "arguments": each}} for each in arguments]
    theirs = [
        *QUESTION,
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls},
        *results,
    ]
    expected = tokenizer.backend.apply_chat_template(theirs, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    ours = [*QUESTION, calling(arguments, content=None, reasoning="Hm."), *reversed(results)]
    assert prompt_of(tokenizer, messages=ours, tools=TOOLS) == prompt_of(tokenizer, messages=theirs, tools=TOOLS)
    assert prompt_of(tokenizer, messages=ours, tools=TOOLS) == expected


def test_calls_are_not_parsed_where_earlier_turns_cannot_be_told_from_the_reply():
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundled.MODEL)
    tokenizer.chat_template = SHOW_TOOLS + (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    )
    with pytest.raises(ApiError, match="does not know how"):
        job_of(moiety.Tokenizer(tokenizer), tools=TOOLS)


def test_a_tokenizers_own_response_template_is_used():
    fields = {"thinking": {"open": "[T]", "close": "[/T]"}, "content": {"optional": False}}
    fields["tool_calls"] = {"open": "[C]", "content": "json", "transform": {"function": "{content}"}}
    tokenizer = tokenizer_of("qwen3", "", json.dumps({"start_anchor": "<|im_start|>assistant\n", "fields": fields}))
    text = '[T]Hm.[/T]So[C]{"name": "run", "arguments": {}}'
    assert read(tokenizer, text, tools=TOOLS) == ("So", "Hm.", [("run", {})], "tool_calls")
    with pytest.raises(moiety.Error, match="response_template in tokenizer_config.json"):
        job_of(tokenizer_of("qwen3", "", '{"fields": {}}'))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("deepseekv3_v5", dict(tools=TOOLS), "no place for tools"),
        ("lfm2_2_5", dict(tools=TOOLS), "does not know how this model writes tool calls"),
        ("smollm2", dict(messages=[*QUESTION, calling([{}])]), "no place for tool_calls"),
        ("gptoss", dict(messages=[*QUESTION, calling([{}, {}])]), "only one of a message's tool_calls"),
        ("qwen3", dict(reasoning_effort="low"), "does not read reasoning_effort"),
        ("qwen3", dict(tools=TOOLS, tool_choice="required"), "tool_choice must be"),
        ("qwen3", dict(tools=TOOLS, tool_choice=TOOLS[0]), "tool_choice must be"),
        ("qwen3", dict(tools=[{"type": "function", "function": {"name": "f", "strict": True}}]), "strict is not"),
        ("qwen3", dict(tools=[{"type": "web_search"}]), "tools.0 must be"),
        ("qwen3", dict(tools=TOOLS, chat_template_kwargs={"tools": []}), "cannot set tools"),
        ("qwen3", dict(continue_final_message=True, add_generation_prompt=True), "cannot both be true"),
        ("qwen3", dict(messages=[{"role": "tool"}]), "messages.0.*needs content"),
        ("qwen3", dict(messages=[calling([[1]])]), "messages.0.tool_calls.0.function.arguments"),
        ("qwen3", dict(messages=[calling([{}], role="user", content="")]), "only an assistant message"),
    ],
)
def test_what_would_not_be_applied_is_refused(name, fields, message):
    with pytest.raises(ApiError, match=message):
        job_of(tokenizer_of(name), **fields)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5", "gptoss", "llama3_1"])
def test_tags_in_any_order_lose_no_text_and_stream_as_they_come_whole(name):
    tokenizer, rng = tokenizer_of(name), random.Random(name)
    message = calling([{"count": 1}], reasoning="Hm.")
    written = prompt_of(tokenizer, messages=[*QUESTION, message], tools=TOOLS, add_generation_prompt=False)
    pieces = re.findall(r"<[^<>]*>|[^<]+", written.rpartition("mean?")[2])
    for _ in range(30):
        runs = [pieces[rng.randrange(len(pieces)) :][: rng.randrange(9)] for _ in range(3)]
        text = "".join("".join(run) + "\n§" for run in runs)
        content, reasoning, calls, _ = read(tokenizer, text, tools=TOOLS)
        assert f"{content}{reasoning}{calls}".count("§") == 3, text


def test_tags_that_a_user_quotes_do_not_make_reasoning_of_a_reply_in_an_unknown_format():
    messages = [{"role": "user", "content": "What is <|assistant|><think> for?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundled.MODEL)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}\n{% endfor %}ai:"
    )
    assert read(moiety.Tokenizer(tokenizer), "A tag.", messages=messages)[:2] == ("A tag.", "")
