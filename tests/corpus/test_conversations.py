"""Each form that files give a conversation in is read as the same one."""

import csv
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from jaxpt.config.data import ReadOptions
from jaxpt.corpus.documents import read_documents, read_texts
from jaxpt.corpus.index import index_corpus
from jaxpt.corpus.listing import list_files
from jaxpt.errors import UserError
from tests.corpus.stores import jsonl, read, write

pytestmark = pytest.mark.usefixtures("here")

ASK, ANSWER = {"role": "user", "content": "Quid?"}, {"role": "assistant", "content": "Nihil."}
FUNCTION = {"name": "find", "arguments": {"city": "Roma"}}
TOOL = {"name": "find", "description": "Finds."}
WITH_TOOLS = {
    "messages": [
        {"role": "system", "content": "Lex."},
        ASK,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": FUNCTION}],
        },
        {"role": "tool", "content": "Hic."},
        ANSWER,
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def conversations(path, **keys):
    options = ReadOptions(**keys)
    spans = index_corpus(list_files([path]), options).spans
    return [each.conversation for each in read_documents(spans, options)]


def lines(*records):
    return write("a.jsonl", "\n".join(map(json.dumps, records)).encode())


def share_gpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, ANSWER], "id": 7},
        {
            "messages": [
                ASK | {"content": [{"type": "text", "text": t} for t in ("Qu", "id?")]},
                ANSWER,
            ]
        },
        {"messages": [ASK, ANSWER | {"content": [{"type": "text", "value": "Nihil."}]}]},
        {"conversations": share_gpt(("Human", "Quid?"), ("gpt", "Nihil.")), "tools": "[]"},
        {"prompt": "Quid?", "completion": "Nihil."},
        {"prompt": [ASK], "completion": [ANSWER]},
    ],
    ids=range(6),
)
def test_every_form_is_found_and_gives_the_same_turns(record):
    write("b.json", json.dumps([record], indent=2).encode())
    pq.write_table(pa.Table.from_pylist([record]), "c.parquet") if "id" in record else None

    for name in (lines(record), "b.json", *["c.parquet"] * ("id" in record)):
        assert (
            conversations(name)
            == conversations(name, format="chat")
            == [{"messages": [ASK, ANSWER]}]
        )


def test_tool_calls_are_the_same_in_openai_s_form_and_in_share_gpt_s():
    call = {"type": "function", "function": FUNCTION | {"arguments": '{"city": "Roma"}'}}
    turns = WITH_TOOLS["messages"]
    open_ai = [*turns[:2], {"role": "assistant", "content": None, "tool_calls": [call]}, *turns[3:]]
    shared = share_gpt(
        ("human", "Quid?"),
        ("function_call", json.dumps(FUNCTION)),
        ("observation", "Hic."),
        ("gpt", "Nihil."),
    )
    records = [
        WITH_TOOLS | {"messages": open_ai},
        {"conversations": shared, "system": "Lex.", "tools": json.dumps([TOOL])},
    ]
    pq.write_table(pa.Table.from_pylist(records[:1]), "a.parquet")  # It fills the turns with nulls.

    assert conversations(lines(*records)) + conversations("a.parquet") == [WITH_TOOLS] * 3


def test_reasoning_is_kept_apart_from_the_answer():
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Nihil."}]

    [found] = conversations(lines({"messages": [ASK, ANSWER | {"content": parts}]}))

    assert found["messages"][1] == ANSWER | {"reasoning_content": "Hm."}


def test_a_prompt_and_its_completion_are_under_the_keys_that_are_named():
    rows = [
        {"q": "Quid?", "more": "", "a": "Nihil."},
        {"q": "Quid?", "more": "Dic.", "a": "Nihil."},
    ]
    with Path("b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    meant = [{"messages": [ASK | {"content": text}, ANSWER]} for text in ("Quid?", "Quid?\n\nDic.")]

    for name in (lines(*rows), "b.csv"):
        assert conversations(name, prompt_key="q,more", completion_key="a") == meant
        with pytest.raises(
            UserError, match="among: q, more, a; or set prompt_key and completion_key"
        ):
            read(name)
    with pytest.raises(UserError, match=r'no "question" \(choose among: q, more, a\)'):
        conversations("b.csv", prompt_key="question", completion_key="a")


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([ASK, {"role": "narrator", "content": "a"}], "'narrator' is an unknown role"),
        ([ASK], "no assistant turn"),
        (
            [ASK | {"content": [{"type": "image_url", "image_url": {}}]}, ANSWER],
            "of type image_url",
        ),
        ([ASK | {"images": ["a.png"]}, ANSWER], 'has "images"'),
        ([ASK, ANSWER | {"content": " "}], "an assistant turn is empty"),
        ([ASK, ANSWER | {"weight": 0}], "an answer has a weight"),
        ([ASK, ANSWER | {"train": False}], "or a mask"),
        ([ASK, {"role": "assistant", "text": "a"}], 'no "content" or "value"'),
        ([ASK, {"from": "function_call", "value": "find("}], "invalid JSON"),
        ([ASK, {"from": "Function_Call", "value": "find("}], "invalid JSON"),
        ([ASK, {"speaker": "gpt", "value": "a"}], 'no "role" or "from" (it has: speaker, value)'),
        ([ASK | {"content": [{"type": "text", "content": "a"}]}, ANSWER], '"text" is None, not'),
        (["a", "b"], "not a list of objects"),
    ],
    ids=range(13),
)
def test_a_bad_conversation_is_named_with_its_file_and_line(turns, cause):
    name = lines({"messages": [ASK, ANSWER]}, {"messages": turns})

    with pytest.raises(UserError, match=f"a.jsonl:2: .*{re.escape(cause)}"):
        conversations(name)
    assert len(conversations(name, max_bad=1)) == 1


def test_a_completion_that_holds_its_prompt_again_is_refused():
    name = lines({"prompt": "Quid?", "chosen": [ASK, ANSWER]})

    with pytest.raises(UserError, match='"chosen" does not begin with an answer'):
        conversations(name, prompt_key="prompt", completion_key="chosen")


def test_an_answer_may_be_the_number_zero():
    [found] = conversations(lines({"messages": [ASK, ANSWER | {"content": 0}]}))
    assert found["messages"][1]["content"] == "0"


def test_a_record_with_text_is_text_unless_chat_is_asked_for():
    name = lines({"text": "a", "messages": [ASK, ANSWER]})

    assert conversations(name) == [None]
    assert conversations(name, format="chat") == [{"messages": [ASK, ANSWER]}]


def test_a_table_of_conversations_beside_others_is_not_skipped_for_its_lack_of_text():
    write("d/a.jsonl", json.dumps(record := {"messages": [ASK, ANSWER]}).encode())
    pyarrow.feather.write_feather(pa.Table.from_pylist([record]), "d/b.arrow")
    pyarrow.feather.write_feather(pa.table({"score": [1]}), "d/c.arrow")

    assert conversations("d") == [record] * 2


def test_conversations_are_refused_where_text_is_meant():
    write("d/a.jsonl", json.dumps({"messages": [ASK, ANSWER]}).encode())
    with pytest.raises(UserError, match=r"holds conversations.*eval\.sets"):
        list(read_texts(["d"], ReadOptions()))

    write("d/b.jsonl", jsonl(["a"]))
    with pytest.raises(
        UserError, match=r"d/a\.jsonl holds conversations and d/b\.jsonl holds text"
    ):
        read("d")


@pytest.mark.parametrize("name", ["a.jsonl", "b.parquet", "c.csv"])
def test_an_answer_with_a_false_label_is_left_out_unless_the_label_is_named(name):
    rows = [{"q": "Quid?", "a": "yes", "label": True}, {"q": "Quid?", "a": "no", "label": False}]
    lines(*rows)
    pq.write_table(pa.Table.from_pylist(rows), "b.parquet")
    write("c.csv", b"q,a,Label\nQuid?,yes,TRUE\nQuid?,no,FALSE\n")

    def answers(key="a", **keys):
        found = conversations(name, prompt_key="q", completion_key=key, **keys)
        return [each["messages"][1]["content"] for each in found]

    assert answers() == answers(where="q != null") == ["yes"]
    assert answers(where="label or not label") == ["yes", "no"]
    assert name != "c.csv" or answers("label") == ["TRUE", "FALSE"]


def test_a_label_that_is_a_class_or_is_of_text_leaves_nothing_out():
    assert len(conversations(lines({"messages": [ASK, ANSWER], "label": 0}))) == 1
    assert read(lines({"text": "a", "label": False})) == ["a"]
