"""Chat templates: from messages to the ids that transformers gives, and which of them are answers.

A conversation is rendered once. Where its answers lie is read from that text: few templates mark
them, so a template is first shown some made-up conversations, to see what it writes before and
after an answer. No message can imitate that, since whatever looks like it is hidden meanwhile.

Some templates close no turn. There, an answer ends with the token that opens the next.
"""

import datetime
import hashlib
import json
import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import numpy as np
import orjson
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxpt.errors import UserError
from jaxpt.tokenizer.huggingface import SETTINGS
from jaxpt.tokenizer.json import JsonVocabulary
from jaxpt.tokenizer.tokenizer import Tokenizer, with_tokens

Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = """\
{%- if tools %}
    {{- '<|im_start|>system\\n<tools>\\n' }}
    {%- for tool in tools %}
        {{- (tool | tojson) + '\\n' }}
    {%- endfor %}
    {{- '</tools><|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\\n' }}
    {%- if 'reasoning_content' in message and message['reasoning_content'] %}
        {{- '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n' }}
    {%- endif %}
    {{- message['content'] or '' }}
    {%- if 'tool_calls' in message and message['tool_calls'] %}
        {%- for call in message['tool_calls'] %}
            {%- set function = call['function'] if 'function' in call else call %}
            {%- set arguments = function['arguments'] %}
            {{- '\\n' if message['content'] or not loop.first else '' }}
            {{- '<tool_call>\\n{"name": ' + (function['name'] | tojson) + ', "arguments": ' }}
            {{- arguments if arguments is string else (arguments | tojson) }}
            {{- '}\\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}
"""

# Stand-ins that no text has, and that no change of case or escaping alters.
_NONCE = f"~{secrets.randbits(64)}"
_MARK = f"{_NONCE}!"
_HIDDEN = re.compile(rf"{_NONCE}-(\d+)~")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


class Encoded(NamedTuple):
    ids: np.ndarray
    is_answer: np.ndarray
    """For each id, whether it is the assistant's to write. The end of its turn is."""


def checked_messages(messages: Any) -> list[Message]:
    """A caller's, as a list of its own. A key whose value is None is taken to be absent."""
    form = "{'role': 'user', 'content': 'Salve!'}"
    if not isinstance(messages, list | tuple):
        raise UserError(f"Give a list of messages, as in [{form}].")
    checked = []
    for number, message in enumerate(messages, start=1):
        given = message.items() if isinstance(message, dict) else ()
        checked.append({"content": ""} | {key: each for key, each in given if each is not None})
        if checked[-1].get("role") not in ROLES or not isinstance(checked[-1]["content"], str):
            raise UserError(
                f"Message {number} must have a role ({', '.join(ROLES)}) and a string as its "
                f"content, as in {form}."
            )
    return checked


def with_chat(tokenizer: Tokenizer) -> Tokenizer:
    """For training on conversations: with its own template, or else with ChatML and its tokens."""
    if tokenizer.chat_day:
        return tokenizer
    if not tokenizer.chat_templates:
        tokenizer = with_tokens(tokenizer, CHATML_TOKENS)
        begin = "" if tokenizer.begin is None else "{{- bos_token }}\n"
        source = tokenizer.source.edited(SETTINGS, chat_template=begin + CHATML)
        tokenizer = replace(tokenizer, source=source)
    tokenizer = replace(tokenizer, chat_day=datetime.date.today().isoformat())
    ChatTemplate(tokenizer).require_trainable()
    return tokenizer


# The made-up conversations. Each text is one word, so that it can be found again.
_ASK, _REPLY = {"role": "user", "content": "Quid"}, {"role": "assistant", "content": "Nihil"}
_THOUGHT = _REPLY | {"reasoning_content": "Cogito"}
_CALL_ID = "a1b2c3d4e"
_FUNCTION = {"name": "quaere", "arguments": {"ubi": "Roma"}}
_CALLS = [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}]
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": _CALLS}
_RESULT = {"role": "tool", "content": "Inventum", "name": "quaere", "tool_call_id": _CALL_ID}
_PARAMETERS = {"type": "object", "properties": {"ubi": {"type": "string", "description": "Locus"}}}
_TOOL = {"name": "quaere", "description": "Instrumentum", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]

# What a template may leave out without a word: a conversation that has it, and its text.
_OPTIONAL = {
    "a system message": ([{"role": "system", "content": "Lex"}, _ASK, _REPLY], None, "Lex"),
    "tools": ([_ASK, _REPLY], _TOOLS, "Instrumentum"),
    "a tool call": ([_ASK, _CALL], _TOOLS, "Roma"),
    "text beside a tool call": ([_ASK, _CALL | _REPLY], _TOOLS, "Nihil"),
    "a tool's result": ([_ASK, _CALL, _RESULT, _REPLY], _TOOLS, "Inventum"),
    "reasoning": ([_ASK, _THOUGHT], None, "Cogito"),
}


def _optional_parts(conversation: Conversation) -> Iterator[str]:
    if conversation.tools:
        yield "tools"
    for message in conversation.messages:
        if message["role"] == "system":
            yield "a system message"
        elif message["role"] == "tool":
            yield "a tool's result"
        if message.get("tool_calls"):
            yield "a tool call"
            if message.get("content"):
                yield "text beside a tool call"
        if message.get("reasoning_content"):
            yield "reasoning"


def _with_every_key(message: Message) -> Message:
    """Templates look for reasoning under different keys."""
    if reasoning := message.get("reasoning_content"):
        return message | {"reasoning": reasoning, "thinking": reasoning}
    return message


def _reasoning_of(message: Message) -> str:
    """Many files keep it in the answer's own text, where templates look for it too."""
    inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    return (message.get("reasoning_content") or inline).strip()


class _Refused(Exception):
    """Why a conversation cannot be written with this template."""


class _Answer(NamedTuple):
    """Where one lies. Anchors are the template's special tokens, numbered within the text."""

    anchor: int
    """The last one before it, or -1."""
    header: str
    """The text from that anchor, or from the start, up to the answer."""
    closing: int
    """The anchor that ends it."""


class _NextTurn(NamedTuple):
    """The token that opens it."""

    after_text: str
    after_call: str


class _Rendered(NamedTuple):
    text: str
    anchors: int
    answers: list[_Answer]


class ChatTemplate:
    """A tokenizer's template. One that writes the date gets `now`, or else `chat_day`."""

    def __init__(self, tokenizer: Tokenizer, now: datetime.datetime | None = None):
        self.tokenizer, self.templates = tokenizer, tokenizer.chat_templates
        if "default" not in self.templates:
            raise UserError(
                f"{tokenizer.name}: has no chat template, so its model has not learned to chat. "
                "Train it on conversations, or continue a text with jaxpt sample."
            )
        self._vocabulary = tokenizer.as_json
        pieces = self._vocabulary.pieces
        self._specials = {pieces[token]: token for token in sorted(self._vocabulary.special_ids)}
        self._special = _any_of(self._specials)
        day = tokenizer.chat_day
        now = now or (datetime.datetime.fromisoformat(day) if day else datetime.datetime.now())
        self._variables: dict[str, Any] = tokenizer.template_tokens | {"strftime_now": now.strftime}
        self._variables["documents"] = None

    @property
    def digest(self) -> str:
        """Of all that decides a conversation's ids, beside the tokenizer's fingerprint."""
        text = "".join(self.templates.values())
        tokens = {k: v for k, v in sorted(self.tokenizer.template_tokens.items()) if k in text}
        day = self.tokenizer.chat_day if "strftime_now" in text else None
        return hashlib.sha256(orjson.dumps([self.templates, tokens, day])).hexdigest()

    def prompt(self, conversation: Conversation, *, parses: bool = False) -> list[int]:
        """The ids from which the model writes the next answer."""
        try:
            text = self._render(self._checked(conversation, parses), asks=True)
        except _Refused as refusal:
            raise UserError(f"{self.tokenizer.name}: {refusal}.") from None
        return self._encode([text.replace(_MARK, "")])[0].tolist()

    def encode_batch(
        self, conversations: Sequence[Conversation], *, parses: bool = False
    ) -> list[Encoded | str]:
        """For each, its ids or the reason that it has none.

        A message that spells a special token stays text, unless `parses`.
        """
        outcomes: list[_Rendered | str] = []
        for conversation in conversations:
            try:
                outcomes.append(self._with_answers(self._checked(conversation, parses)))
            except _Refused as refusal:
                outcomes.append(str(refusal))
        encoded = self._masked([each for each in outcomes if not isinstance(each, str)])
        return [each if isinstance(each, str) else next(encoded) for each in outcomes]

    def dropped_reasoning(self, conversation: Conversation, *, parses: bool = False) -> int:
        """Its bytes, in a conversation that has ids. Some templates write only the latest."""
        if not any(map(_reasoning_of, conversation.messages)):
            return 0
        checked = self._checked(conversation, parses)
        text, dropped = self._render(checked), 0
        for given, written in zip(conversation.messages, checked.messages, strict=True):
            if _reasoning_of(written) not in text:
                dropped += len(_reasoning_of(given).encode())
        return dropped

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens with which the model hands back its turn: after text, or after a call."""
        if self._next_turn:
            return [self._specials[piece] for piece in dict.fromkeys(self._next_turn)]
        after_text = self._specials_after([_ASK, _REPLY], None, "Nihil")[:1]
        after_call = self._specials_after([_ASK, _CALL], _TOOLS, "Roma")
        ends = after_text if set(after_text) & set(after_call) else after_text + after_call[-1:]
        # Earlier answers may end with another token, and a model cannot know which is the last.
        after_thought = self._specials_after([_ASK, _THOUGHT], None, "Cogito")[:1]
        if ends and self._midway_end != after_thought:
            ends = ends + self._midway_end
        return [self._specials[piece] for piece in dict.fromkeys(ends)]

    def require_trainable(self) -> None:
        """Refuse a template in whose text the answers, or their ends, cannot be told."""
        try:
            conversation = Conversation([_ASK, _REPLY, _ASK, _REPLY])
            self._render(conversation)
            if not self.stop_ids:
                raise _Refused("its chat template ends an answer with no special token to stop at")
            [encoded] = self.encode_batch([conversation])
            answers = ""
            if isinstance(encoded, Encoded):
                answers = self.tokenizer.decode(encoded.ids[encoded.is_answer])
            if answers.count("Nihil") != 2 or "Quid" in answers:
                raise _Refused("its chat template does not show where an answer begins")
        except _Refused as refusal:
            raise UserError(
                f"{self.tokenizer.name}: {refusal}. In a copy of its folder, mend the template, "
                "or remove it to get ChatML."
            ) from None

    # From messages to text.

    def _render(self, conversation: Conversation, *, asks: bool = False) -> str:
        messages, tools = list(map(_with_every_key, conversation.messages)), conversation.tools
        name = "tool_use" if tools and "tool_use" in self.templates else "default"
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": asks}
        try:
            return _compiled(self.templates[name]).render(self._variables | given)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise _Refused(f"its chat template says: {str(error).rstrip('.'):.300}") from None

    def _checked(self, conversation: Conversation, parses: bool) -> Conversation:
        """With stand-ins for whatever would pass for the template's own text."""
        if self.left_out and (lost := self.left_out.intersection(_optional_parts(conversation))):
            part = min(lost, key=list(_OPTIONAL).index)
            raise _Refused(f"its chat template has no place for {part}, and would drop that")
        try:
            content = orjson.dumps(tuple(conversation))
        except orjson.JSONEncodeError as error:
            raise _Refused(f"a message is not plain UTF-8 text: {error}") from None
        if parses or not self._reserved_in_json.search(content):
            return conversation
        return Conversation(*self._hidden(list(conversation)))

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(each) for each in value]
        if not isinstance(value, str):
            return value
        reserved = self._reserved
        return _any_of(reserved).sub(lambda found: f"{_NONCE}-{reserved.index(found[0])}~", value)

    @cached_property
    def _reserved(self) -> list[str]:
        plain = (header.strip() for header in self._headers if not self._special.search(header))
        return [*self._specials, *filter(None, plain)]

    @cached_property
    def _reserved_in_json(self) -> re.Pattern[bytes]:
        spellings = (orjson.dumps(each)[1:-1].decode() for each in self._reserved)
        return re.compile(_any_of(spellings).pattern.encode())

    # What the made-up conversations show.

    def _tried(self, messages: list[Any], tools: Any, *, asks: bool = False) -> str:
        """No text, if the template refuses them."""
        with suppress(_Refused):
            return self._render(Conversation(messages, tools), asks=asks).replace(_MARK, "")
        return ""

    def _specials_after(self, messages: list[Any], tools: Any, word: str) -> list[str]:
        _, found, after = self._tried(messages, tools).partition(word)
        return self._special.findall(after) if found else []

    @cached_property
    def left_out(self) -> set[str]:
        """The parts of a conversation that the template has no place for, such as `tools`."""
        return {
            part
            for part, (messages, tools, word) in _OPTIONAL.items()
            if (text := self._tried(messages, tools)) and word not in text
        }

    @cached_property
    def _headers(self) -> list[str]:
        """What the template writes before an answer to a user, and before one to a tool."""
        units = re.compile(f"{self._special.pattern}|.", re.DOTALL).findall

        def shared_start(one: str, other: str) -> str:
            pairs = zip(units(one), units(other), strict=False)
            return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

        headers = []
        for messages, tools in ([_ASK], None), ([_ASK, _CALL, _RESULT], _TOOLS):
            last = messages[-1]["content"]
            asked = self._tried(messages, tools, asks=True).partition(last)[2]
            unasked = self._tried(messages, tools).partition(last)[2]
            # A prompt may open the reasoning too, which an earlier answer may be written without.
            for following in [_REPLY], [_REPLY, _ASK, _REPLY]:
                answered = self._tried([*messages, *following], tools).partition(last)[2]
                before = shared_start(asked, answered)
                if not (header := before.removeprefix(shared_start(before, unasked))):
                    # The question's own end is the header, without a call's id that it may hold.
                    specials = [found.start() for found in self._special.finditer(before)]
                    header = before[max(specials, default=0) :]
                headers.append(header)
        return [header for header in dict.fromkeys(headers) if header]

    @cached_property
    def _header(self) -> re.Pattern[str]:
        return _any_of(self._headers)

    @cached_property
    def _midway_end(self) -> list[str]:
        """The token, if any, that ends an answer which is not the last."""
        return self._specials_after([_ASK, _REPLY, _ASK], None, "Nihil")[:1]

    @cached_property
    def _next_turn(self) -> _NextTurn | None:
        """None if the template closes an answer itself."""
        if self._specials_after([_ASK, _REPLY], None, "Nihil") or not self._midway_end:
            return None
        within_call = self._specials_after([_ASK, _CALL], _TOOLS, "Roma")
        with_result = self._specials_after([_ASK, _CALL, _RESULT], _TOOLS, "Roma")
        after_call = with_result[len(within_call) :] or self._midway_end
        return _NextTurn(self._midway_end[0], after_call[0])

    @cached_property
    def _stops(self) -> set[str]:
        return {self._vocabulary.pieces[token] for token in self.stop_ids}

    @cached_property
    def _anchors(self) -> set[str]:
        text = self._tried([_ASK, _REPLY], None) + "".join(self._headers)
        return {*self._special.findall(text), *self._stops, *self._midway_end}

    @cached_property
    def _anchor(self) -> re.Pattern[str]:
        return _any_of(self._anchors)

    # From text to ids, and the answers among them.

    def _with_answers(self, conversation: Conversation) -> _Rendered:
        text = self._render(conversation) + self._missing_end(conversation.messages)
        if len(parts := text.split(_MARK)) > 1:
            text, starts = "".join(parts), list(accumulate(map(len, parts[:-1])))
        else:
            starts = [found.end() for found in self._header.finditer(text)]
        anchors = list(self._anchor.finditer(text))
        offsets = [anchor.start() for anchor in anchors]
        answers = []
        for start in starts:
            following = bisect_left(offsets, start)
            header = text[offsets[following - 1] if following else 0 : start]
            for number in range(following, len(anchors)):
                if self._ends_answer(anchors[number]):
                    answers.append(_Answer(following - 1, header, number))
                    break
        roles = ["", *(message["role"] for message in conversation.messages)]
        turns = sum(role == "assistant" != before for before, role in pairwise(roles))
        if len(answers) < turns:
            raise _Refused(f"its chat template sets off only {len(answers)} of the {turns} answers")
        return _Rendered(text, len(anchors), answers)

    def _missing_end(self, messages: list[Message]) -> str:
        """The token that a template which closes no turn would write after the last answer."""
        if not (self._next_turn and messages):
            return ""
        if ("assistant", "system") in pairwise(message["role"] for message in messages):
            raise _Refused("its chat template has no end for an answer before a system message")
        if messages[-1]["role"] != "assistant":
            return ""
        is_call = messages[-1].get("tool_calls")
        return self._next_turn.after_call if is_call else self._next_turn.after_text

    def _ends_answer(self, anchor: re.Match[str]) -> bool:
        """The token that ends an earlier answer may also end the reasoning within one."""
        if anchor[0] in self._stops:
            return True
        return anchor[0] in self._midway_end and not self._header.match(anchor.string, anchor.end())

    def _masked(self, batch: list[_Rendered]) -> Iterator[Encoded | str]:
        """An answer starts as many bytes after its anchor as its header has, once it is encoded.

        So it does not matter what the tokenizer adds to a text or drops from it. A token that is
        partly the header's and partly the answer's is the answer's.
        """
        if not batch:
            return
        headers = list({answer.header: None for each in batch for answer in each.answers})
        lengths = np.maximum(self.tokenizer.token_bytes, 1)
        sizes = (int(lengths[ids].sum()) for ids in self._encode(headers))
        header_bytes = dict(zip(headers, sizes, strict=True))

        encodings = self._encode([each.text for each in batch])
        ids = np.concatenate(encodings)
        edges = [0, *accumulate(map(len, encodings))]
        bytes_before = np.concatenate([[0], lengths[ids].cumsum()])
        is_anchor = np.zeros(len(lengths), bool)
        is_anchor[[self._specials[piece] for piece in self._anchors]] = True
        found = np.flatnonzero(is_anchor[ids])
        anchors, firsts = found.tolist(), found.searchsorted(edges).tolist()
        are_whole = np.diff(firsts) == [each.anchors for each in batch]

        origins, skipped, ends = [], [], []
        for number in np.flatnonzero(are_whole).tolist():
            for anchor, header, closing in batch[number].answers:
                origins.append(anchors[firsts[number] + anchor] if anchor >= 0 else edges[number])
                skipped.append(header_bytes[header])
                ends.append(anchors[firsts[number] + closing] + 1)
        starts = bytes_before.searchsorted(bytes_before[origins] + skipped, side="right") - 1
        is_answer = np.zeros(len(ids), bool)
        for start, end in zip(starts.tolist(), ends, strict=True):
            is_answer[start:end] = True
        for (start, end), is_whole in zip(pairwise(edges), are_whole.tolist(), strict=True):
            if is_whole:
                yield Encoded(ids[start:end], is_answer[start:end])
            else:
                yield "its tokenizer does not find each special token that its chat template writes"

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._vocabulary.encode_batch(texts, parses=True)
        return [
            self._encode_with_hidden(text) if _NONCE in text else np.asarray(ids, np.int64)
            for text, ids in zip(texts, encodings, strict=True)
        ]

    def _encode_with_hidden(self, text: str) -> np.ndarray:
        """The template's special tokens go by other names, so that the messages' can be text."""
        vocabulary, own_ids = _with_aliases(self._vocabulary)
        text = self._special.sub(lambda found: _alias(self._specials[found[0]]), text)
        text = _HIDDEN.sub(lambda found: self._reserved[int(found[1])], text)
        return own_ids[vocabulary.encode_batch([text])[0]]


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """The longest first, as a tokenizer finds them."""
    longest_first = sorted(spellings, key=lambda each: (-len(each), each))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _alias(token: int) -> str:
    return f"{_NONCE}+{token}~"


@lru_cache(maxsize=1)
def _with_aliases(vocabulary: JsonVocabulary) -> tuple[JsonVocabulary, np.ndarray]:
    """With a second name for each special token, which text does give; and each id's own id."""
    specials, size = sorted(vocabulary.special_ids), len(vocabulary.pieces)
    aliases = [
        vocabulary.added[token] | {"id": size + n, "content": _alias(token), "special": False}
        for n, token in enumerate(specials)
    ]
    added = [*vocabulary.spec["added_tokens"], *aliases]
    own_ids = np.array([*range(size), *specials])
    return JsonVocabulary(vocabulary.spec | {"added_tokens": added}), own_ids


# Jinja, set up as transformers does.


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which some templates mark an answer."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        mark = jinja2.nodes.Output([jinja2.nodes.TemplateData(_MARK)], lineno=line)
        return [mark, *body]


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter is for HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    """In the sandbox, since a template comes with a model that anyone may have published."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise
    compiled = sandbox.from_string(template)
    compiled.globals = dict(compiled.globals)  # Each render copies them, and a ChainMap is slow.
    return compiled
