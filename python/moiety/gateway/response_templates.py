"""How models mark up reasoning and tool calls, as response templates for transformers' `ResponseParser`.

A template lists the fields of a reply, each with the patterns that open and close it. Text outside all the others
belongs to `content`. `^` matches at the start of the assistant's turn.
"""

from typing import Any

Template = dict[str, Any]

# What a prompt has before the assistant's turn. A bare `</think>` after it says that the model is not to reason.
TURN_START = "|".join(
    [
        r"<\|im_start\|>assistant\n",
        r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n",
        r"(?:<\|assistant\|>|<｜Assistant｜>)(?:</think>)?",
        r"<｜tool▁outputs?▁end｜>",
    ]
)
_GAP = r"\n{0,2}"  # The line breaks around a tag are no part of the text.
_THINK = {"open_pattern": rf"^{_GAP}<think>{_GAP}", "close_pattern": rf"{_GAP}</think>{_GAP}"}
_NAMED_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
_NAME = r"(?P<name>[^\s<>\"]+)"


def _json_call(opening: str, closing: str, transform: Template = _NAMED_CALL) -> Template:
    """A call whose arguments are a JSON object."""
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "repeats": True,
        "content": "json",
        "transform": transform,
    }


def _tagged_call(opening: str, closing: str, key: tuple[str, str], value_end: str) -> Template:
    """A call with a tag for each argument. `key` is what stands before and after an argument's name."""
    before, after = key
    tag = rf'{before}(?P<key>[^<>"]+){after}(?P<value>.*?){value_end}'
    tag += r"|\S"  # The parser would skip a broken tag, and so lose an argument. A match without a key makes it fail.
    return _json_call(opening, closing) | {"content": "xml-inline", "content_args": {"tag_pattern": tag}}


_DEEPSEEK_OPENING = rf"(?:{_GAP}<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"
_DEEPSEEK_CLOSING = r"<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?"

# The `tool_calls` field of each way to write a call.
CALL_FIELDS = [
    # Qwen2.5, Qwen3 and others that follow Hermes
    _json_call(rf"{_GAP}<tool_call>", r"</tool_call>\s*", {"function": "{content}"}),
    # Qwen3-Coder, Qwen3.5
    _tagged_call(
        rf"{_GAP}<tool_call>\s*<function={_NAME}>",
        r"</function>\s*</tool_call>\s*",
        ("<parameter=", r">\n?"),
        r"\n?</parameter>",
    ),
    # GLM
    _tagged_call(
        rf"{_GAP}<tool_call>{_NAME}(?=\s*<)",
        r"</tool_call>\s*",
        ("<arg_key>", r"</arg_key>\s*<arg_value>"),
        "</arg_value>",
    ),
    # DeepSeek-V3, R1
    _json_call(rf"{_DEEPSEEK_OPENING}function<｜tool▁sep｜>{_NAME}\n```json\n", rf"\n```{_DEEPSEEK_CLOSING}"),
    # DeepSeek-V3.1
    _json_call(rf"{_DEEPSEEK_OPENING}{_NAME}<｜tool▁sep｜>", _DEEPSEEK_CLOSING),
    # DeepSeek-V3.2, V4
    _tagged_call(
        rf'(?:{_GAP}<｜DSML｜[ \w]*calls>\s*)?<｜DSML｜ ?invoke name="{_NAME}">',
        r"</｜DSML｜ ?invoke>\s*(?:</｜DSML｜[ \w]*calls>)?",
        ('<｜DSML｜ ?parameter name="', r'" string="\w+">'),
        "</｜DSML｜ ?parameter>",
    ),
    # Llama 3
    _json_call(
        rf'^(?:<\|python_tag\|>)?\{{(?:"type": "function", )?"name": "{_NAME}", "parameters": ',
        r"\}\s*(?:<\|eot_id\|>|$)",
    ),
]

# gpt-oss writes a reply as several messages, each on a channel. A message with a recipient is a call; the
# recipient stands before or after the channel. Commentary without one is meant for the user, as the final message is.
_HARMONY_START = r"(?:^|<\|start\|>assistant)"
_HARMONY_CHANNEL = r"<\|channel\|>\w+"
HARMONY: Template = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning": {
            "open_pattern": rf"{_HARMONY_START}<\|channel\|>analysis<\|message\|>",
            "close": "<|end|>",
        },
        "tool_calls": _json_call(
            rf"{_HARMONY_START}(?:{_HARMONY_CHANNEL})? to=functions\.{_NAME}(?:{_HARMONY_CHANNEL})?"
            r" ?(?:<\|constrain\|>)?(?:json|code)?<\|message\|>",
            r"<\|call\|>",
        ),
        "content": {  # What closes it is left out of the text, and it opens again at once.
            "close_pattern": rf"<\|end\|>|{_HARMONY_START}<\|channel\|>(?:final|commentary)"
            r"(?: ?<\|constrain\|>\w+)?<\|message\|>"
        },
    },
}


def with_tags(call: Template | None, *, thinks: bool) -> Template:
    """The template of a model that calls tools as `call` says, if at all, and may reason between `<think>` tags."""
    fields = {"content": {}, "reasoning": _THINK if thinks else None, "tool_calls": call}
    return {
        "start_anchor_pattern": TURN_START,
        "fields": {name: field for name, field in fields.items() if field is not None},
    }
