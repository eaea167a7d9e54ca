"""Chat templates in the styles that published models have, and conversations to try them on."""

from dataclasses import replace

from jaxpt.tokenizer.chat import Conversation
from jaxpt.tokenizer.huggingface import SETTINGS
from jaxpt.tokenizer.tokenizer import with_tokens

# A role between two tokens, trimmed text, a begin token, and another end for a call.
HEADERS = """{{ bos_token }}
{%- if tools %}<|head|>system<|body|>{{ '\\n\\n' + tools | tojson(indent=2) }}<|over|>{% endif %}
{%- for m in messages %}
    {{- '<|head|>' + m.role + '<|body|>\\n\\n' + m.content | trim }}
    {%- if m.tool_calls %}<|call|>{{ m.tool_calls[0].function | tojson }}<|wait|>
    {%- else %}<|over|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant<|body|>\\n\\n' }}{% endif %}"""

# No header for an answer, marks that are plain text, and the end token after each answer.
BRACKETS = """{{ bos_token }}
{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if system else 0:] %}
    {%- if m.role != ('user', 'assistant')[loop.index0 % 2] %}
        {{- raise_exception('The roles must alternate.') }}
    {%- elif m.role == 'user' %}
        {{- '[INST] ' + (system if loop.last or loop.revindex == 2 else '') + m.content }} [/INST]
    {%- else %}
        {{- ' ' + m.content + eos_token }}
    {%- endif %}
{%- endfor %}"""

# It marks its answers, with the line break after them, and writes the year.
MARKED = """{{ strftime_now('%Y') }}
{% for m in messages %}<|head|>{{ m.role[0] }}=
{%- if m.role == 'assistant' %}{{ ' (aloud)' if loop.index > 2 }}{% generation %}
{{ m.content }}<|over|>
{% endgeneration %}{% else %}{{ m.content }}<|over|>
{% endif %}{% endfor %}{{ '<|head|>a=' if add_generation_prompt }}"""

# Only the last answer has reasoning, which the prompt opens. Earlier ones end with another token.
THINKING = """{% for m in messages %}<|head|>{{ m.role }}:
{%- if m.role != 'assistant' %}{{ m.content }}<|over|>
{%- elif loop.last %}<think>{{ m.reasoning_content }}</think>{{ m.content }}<|wait|>
{%- else %}{{ m.content }}<|over|>{% endif %}
{%- endfor %}{{ '<|head|>assistant:<think>' if add_generation_prompt }}"""

# Reasoning has a key and a message of its own, which ends as an earlier answer does.
CHANNELS = """{% for m in messages %}
{%- if m.thinking %}<|head|>assistant<|body|>think:{{ m.thinking }}<|over|>{% endif %}
<|head|>{{ m.role }}<|body|>say:{{ m.content }}
{{- '<|wait|>' if loop.last and m.role == 'assistant' else '<|over|>' }}
{%- endfor %}{{ '<|head|>assistant' if add_generation_prompt }}"""

# No header for an answer, and a tool's result ends with its call's id.
CALL_IDS = """{% for m in messages %}
{%- if m.role == 'user' %}{{ tools | tojson }}{{ m.content }}<|body|>
{%- elif m.role == 'tool' %}{{ m.content }} for {{ m.tool_call_id }}<|wait|>
{%- else %}{{ m.tool_calls[0].function.arguments if m.tool_calls else m.content }}<|over|>
{%- endif %}{% endfor %}"""

# No turn is closed. A call has a special token within it.
UNCLOSED = """{{ tools | tojson if tools }}{% for m in messages %}
{{- {'assistant': '<|body|>', 'tool': '<|wait|>', 'user': '<|head|>'}.get(m.role, '<|over|>') }}
{{- m.content }}{{ m.tool_calls[0].function.arguments ~ '<|call|>' if m.tool_calls }}
{%- endfor %}{{ '<|body|>' if add_generation_prompt }}"""

STYLES = {"chatml": None, "headers": HEADERS, "brackets": BRACKETS, "marked": MARKED}
TOKENS = ["<|head|>", "<|body|>", "<|over|>", "<|call|>", "<|wait|>"]


def with_template(tokenizer, template):
    if template is None:
        return tokenizer
    tokenizer = with_tokens(tokenizer, TOKENS)
    return replace(tokenizer, source=tokenizer.source.edited(SETTINGS, chat_template=template))


def turns(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return Conversation(([{"role": "system", "content": system}] if system else []) + messages)


PLAIN = [
    turns("What is the parser for?", "It reads the arguments."),
    turns("é 玫", "😀 the", "assistant", "user", "the", "the", system="Be brief."),
    turns("one\n\n", "two \n ", "", "3 + 4"),
    turns("Nothing?", ""),
]

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds <a> & b, é"}}]
_CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 2, "a": 3}}}
WITH_TOOLS = Conversation(
    [
        {"role": "user", "content": "Two and three?"},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "5"},
        {"role": "assistant", "content": "Five."},
    ],
    TOOLS,
)
