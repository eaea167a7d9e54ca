"""A record's conversation, in the one form that chat templates take, from those that files have:
`messages`, ShareGPT's `conversations`, or a prompt with its completion."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

import orjson

from jaxpt.corpus.files import BadRecord, field_names

Fields = dict[str, Any]
Message = dict[str, Any]

_TURNS = ("messages", "conversations", "conversation")
SIGN = re.compile(rb'"(messages|conversations?|completion)"\s*:')
"""What the start of a JSON file must have, if it is to be looked at for conversations."""

LABEL = "label"

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


def keys_read(prompt_key: str | None, completion_key: str | None) -> list[str]:
    if prompt_key and completion_key:
        own = [*_prompt_keys(prompt_key), completion_key]
    else:
        own = [*_TURNS, "prompt", "completion"]
    return [*own, "system", "tools", *_MEDIA]


def is_to_avoid(fields: Fields) -> bool:
    """Whether preference data, as KTO has it, marks this answer as one not to give."""
    label = fields.get(LABEL)
    return label is False or (isinstance(label, str) and label.strip().lower() == "false")


def has_one(fields: Fields) -> bool:
    return any(isinstance(fields.get(key), list) for key in _TURNS) or _is_pair(fields)


def conversation_in(fields: Fields, prompt_key: str | None, completion_key: str | None) -> Fields:
    """Its `messages`, and its `tools` if it has any. A null, as tables have, counts as absent."""
    _refuse_media(fields)
    messages = [_message(turn) for turn in _turns(fields, prompt_key, completion_key)]
    if not any(each["role"] == "assistant" for each in messages):
        raise BadRecord("this conversation has no assistant turn, so nothing to learn")
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _with_parts("system", fields["system"], {}))
    conversation: Fields = {"messages": messages}
    if tools := _objects(fields.get("tools") or [], "tools"):
        conversation["tools"] = [_as_function(_without_nulls(tool)) for tool in tools]
    return conversation


def text_of(conversation: Fields) -> str:
    """What its turns say: the text that a tokenizer is trained on, and that cleaning goes by."""
    texts: list[str | None] = []
    for message in conversation["messages"]:
        texts += (message.get("reasoning_content"), message["content"])
        texts += (orjson.dumps(call["function"]).decode() for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, texts))


def _is_pair(fields: Fields) -> bool:
    return "prompt" in fields and "completion" in fields


def _prompt_keys(prompt_key: str) -> list[str]:
    return [key.strip() for key in prompt_key.split(",")]


def _turns(fields: Fields, prompt_key: str | None, completion_key: str | None) -> list[Fields]:
    if prompt_key and completion_key:
        return list(_pair(fields, _prompt_keys(prompt_key), completion_key))
    for key in _TURNS:
        if fields.get(key) is not None:
            return _objects(fields[key], key)
    if _is_pair(fields):
        return list(_pair(fields, ["prompt"], "completion"))
    raise BadRecord(
        'there is no "messages" or "conversations" (for a prompt and its completion, set '
        f"prompt_key and completion_key among: {field_names(fields)})"
    )


def _pair(fields: Fields, prompt_keys: list[str], completion_key: str) -> Iterator[Fields]:
    """Either may be turns already. Of several prompt keys, only the first must be there."""
    for role, keys in (("user", prompt_keys), ("assistant", [completion_key])):
        if keys[0] not in fields:
            raise BadRecord(
                f'there is no "{keys[0]}" (set prompt_key and completion_key among: '
                f"{field_names(fields)})"
            )
        if isinstance(fields[keys[0]], list):
            turns = _objects(fields[keys[0]], keys[0])
            if role == "assistant" and turns and _message(turns[0])["role"] != role:
                raise BadRecord(
                    f'"{keys[0]}" does not begin with an answer, so it would repeat the prompt '
                    '(to train on it alone, rename it "messages")'
                )
            yield from turns
            continue
        texts = [_string(fields[key], key) for key in keys if fields.get(key) not in (None, "")]
        if not texts:
            raise BadRecord(f'"{keys[0]}" is empty')
        yield {"role": role, "content": "\n\n".join(texts)}


def _message(turn: Fields) -> Message:
    if (given := turn.get("role") or turn.get("from")) is None:
        raise BadRecord(f'a turn has no "role" or "from" (it has: {field_names(turn)})')
    speaker = str(given).strip().lower()
    if not (role := _ROLES.get(speaker)):
        raise BadRecord(
            f"{reprlib.repr(given)} is an unknown role (the roles are system, user, assistant "
            "and tool)"
        )
    content: Any = turn.get("value") if turn.get("content") is None else turn["content"]
    is_plain = len(turn) == 2 and isinstance(content, str) and speaker != "function_call"
    if is_plain and content.strip():  # Nearly every turn is, and is spared the rest.
        return {"role": role, "content": content}
    _refuse_media(turn)
    is_masked = turn.get("masked") or any(turn.get(key) is False for key in ("train", "training"))
    if role == "assistant" and (is_masked or turn.get("weight") not in (None, 1)):
        raise BadRecord("an answer has a weight or a mask, but all are trained on alike")
    if speaker == "function_call":
        content = [{"type": "tool_call", "value": content}]
    message = _with_parts(role, content, turn)
    if role == "tool":
        message |= {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}
    elif role == "assistant" and not (message["content"].strip() or "tool_calls" in message):
        raise BadRecord("an assistant turn is empty")
    return message


def _with_parts(role: str, content: Any, turn: Fields) -> Message:
    texts, thoughts = [], [_string(turn[key], key) for key in _REASONING if turn.get(key)]
    calls = _objects(turn.get("tool_calls") or turn.get("function_call") or [], "tool_calls")
    if content is None and not calls:
        raise BadRecord(
            f'a turn has no "content" or "value" (it has: {field_names(_without_nulls(turn))})'
        )
    content = "" if content is None else content
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(_string(part, "content"))
            continue
        kind = str(part.get("type"))
        value = next((part[k] for k in ("text", "value", kind) if part.get(k) is not None), None)
        if kind in _TEXT_PARTS:
            texts.append(_string(value, "text"))
        elif kind in _REASONING:
            thoughts.append(_string(value, kind))
        elif kind == "tool_call":
            calls = [*calls, *_objects(value, kind)]
        else:
            raise BadRecord(f"a turn has a part of type {kind[:40]}, and only text is read")
    message: Message = {"role": role, "content": "".join(texts)}
    if (thoughts or calls) and role != "assistant":
        raise BadRecord(f"a {role} turn has reasoning or a tool call, as only an answer may")
    if thoughts:
        message["reasoning_content"] = "\n\n".join(dict.fromkeys(thoughts))
    if calls:
        message["tool_calls"] = [_call(each) for each in calls]
    return message


def _call(given: Fields) -> Fields:
    function = _as_function(given)["function"]
    name = _string(function.get("name"), "a tool call's name")
    arguments = _objects(function.get("arguments") or function.get("parameters") or {}, "arguments")
    if len(arguments) != 1:
        raise BadRecord(f"the arguments of a call to {name[:40]} are not one JSON object")
    call = {"type": "function", "function": {"name": name, "arguments": arguments[0]}}
    return call | ({"id": given["id"]} if given.get("id") else {})


def _as_function(given: Fields) -> Fields:
    is_wrapped = isinstance(given.get("function"), dict)
    return given if is_wrapped else {"type": "function", "function": given}


def _without_nulls(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value is not None}


def _objects(value: Any, key: str) -> list[Fields]:
    """One object or a list of them. Files often keep either as a string of JSON."""
    try:
        value = orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError as error:
        raise BadRecord(f'"{key}" is a string of invalid JSON: {error.msg}') from None
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(f'"{key}" is {reprlib.repr(value)}, not a list of objects')
    return items


def _string(value: Any, key: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):  # As a sum's answer often is.
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f'"{key}" is {reprlib.repr(value)}, not a string')
    return value


def _refuse_media(fields: Fields) -> None:
    for key in _MEDIA:
        if fields.get(key):
            raise BadRecord(f'this conversation has "{key}", and only text is read')
