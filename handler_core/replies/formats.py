"""How each family of models marks its reasoning and its tool calls, as fields of transformers' response templates.

No format is assumed: `turn_format.py` takes the one that reads back what the model's own chat template writes.
"""

from dataclasses import dataclass
from typing import Any

from handler_core.turns import reasoning, tool_calls

_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_LISTED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
_BAR, _LOW = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"  # in DeepSeek's tokens


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    opener: str
    closer: str
    separators: tuple[str, ...] = ()  # patterns of the marks between a turn's parts


@dataclass(frozen=True)
class CallFormat:
    name: str
    field: dict[str, Any]
    separators: tuple[str, ...] = ()


def _json(opener: str, closer: str, **options: Any) -> dict[str, Any]:
    return {"open_pattern": opener, "close_pattern": closer, "content": "json", "transform": _NAMED} | options


def _tags(opener: str, closer: str, argument: str, **options: Any) -> dict[str, Any]:
    """The arguments are tags with a `key` and a `value`. The tool's schema says which values are no strings."""
    return _json(opener, closer, content="xml-inline", content_args={"tag_pattern": argument} | options)


def _list(opener: str, closer: str, content: str) -> dict[str, Any]:
    return _json(opener, closer, content=content, transform=_LISTED, transform_each=True)


def _deepseek(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', _LOW)}{_BAR}>"


THINK_TAGS = ReasoningFormat("think tags", reasoning.OPEN, reasoning.CLOSE, (reasoning.CLOSE,))
REASONING_FORMATS = (
    THINK_TAGS,
    ReasoningFormat("Gemma", "<|channel>thought", "<channel|>"),
    ReasoningFormat("Mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat(
        "Harmony",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        (
            r"<\|end\|>",
            r"<\|start\|>assistant",
            r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
        ),
    ),
    ReasoningFormat(
        "Muse",
        " to=self<|message|>",
        "<|eom|>",
        (r"<\|eom\|>", r"<\|start\|>assistant", r" to=(?!self<)[\w.-]+<\|message\|>"),
    ),
    ReasoningFormat(
        "Inkling",
        "<|content_thinking|>",
        "<|end_message|>",
        (r"<\|end_message\|>", r"<\|message_model\|>", r"<\|content_text\|>"),
    ),
)

CALL_TAGS = CallFormat(
    "tool_call tags",
    _json(tool_calls.OPEN, tool_calls.CLOSE, transform={"type": "function", "function": "{content}"}),
)
# Its field gives text, since transformers reads Python calls only as a list.
CALL_LINES = CallFormat("OLMo", {"open": "<function_calls>", "close": "</function_calls>"})
CALL_FORMATS = (
    CALL_TAGS,
    CALL_LINES,
    CallFormat(
        "Qwen XML",
        _tags(
            rf"<tool_call>\s*<function={_NAME}>",
            r"</function>\s*</tool_call>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    CallFormat(
        "MiniCPM",
        _tags(
            rf'<function name="{_NAME}">',
            "</function>",
            r'<param name="(?P<key>[^"]+)">(?:<!\[CDATA\[)?(?P<value>.*?)(?:\]\]>)?</param>',
        ),
    ),
    CallFormat(
        "GLM",
        _tags(
            rf"<tool_call>\s*{_NAME}",
            "</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    CallFormat(
        "Gemma",
        _json(
            rf"<\|tool_call>call:{_NAME}",
            r"<tool_call\|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
    ),
    CallFormat("LFM", _list(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list")),
    CallFormat(
        "Llama",  # nothing marks its call, so only a reply that is all one call counts
        _json(
            rf'(?:\A|<\|python_tag\|>)\s*\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",\s*"parameters":',
            r"\}\s*\Z",
        ),
    ),
    CallFormat("Mistral", _json(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z")),
    CallFormat("Mistral list", _list(r"\[TOOL_CALLS\]", r"\Z", "json")),
    CallFormat(
        "Harmony",
        _json(
            rf"(?:<\|channel\|>(?:commentary|analysis))? to=functions\.{_NAME} ?(?:<\|channel\|>\w+ ?)?"
            r"(?:<\|constrain\|>)?(?:json)?<\|message\|>",
            r"<\|call\|>|<\|end\|>",
        ),
    ),
    CallFormat(
        "DeepSeek",
        _json(
            rf"{_deepseek('tool call begin')}(?:function{_deepseek('tool sep')})?(?!function<){_NAME}"
            rf"(?:{_deepseek('tool sep')}|\n```json)",
            rf"(?:```)?{_deepseek('tool call end')}",
        ),
        (_deepseek("tool calls begin"), _deepseek("tool calls end")),
    ),
    CallFormat(
        "DSML",
        _tags(
            rf'<{_BAR}DSML{_BAR} ?invoke name="{_NAME}">',
            rf"</{_BAR}DSML{_BAR} ?invoke>",
            rf'parameter name="(?P<key>[^"]+)" string="(?P<string>\w+)">(?P<value>.*?)</{_BAR}DSML{_BAR} ?parameter>',
            value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
        ),
        (rf"</?{_BAR}DSML{_BAR} ?\w*calls>",),
    ),
    CallFormat(
        "Muse",
        _tags(
            rf'<atem:invoke name="{_NAME}">',
            "</atem:invoke>",
            r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        ("</?atem:function_calls>",),
    ),
    CallFormat(
        "Inkling",
        _json(
            r"(?:\A|<\|message_model\|>)[\w.-]*<\|content_invoke_tool_json\|>",
            r"<\|end_message\|>",
            transform={"type": "function", "function": {"name": "{content.name}", "arguments": "{content.args}"}},
        ),
    ),
)
