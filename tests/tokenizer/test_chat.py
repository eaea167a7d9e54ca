"""Chat templates: the ids of a conversation, which of them are answers, and what exports carry."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from jaxpt import UserError
from jaxpt.convert.export import export
from jaxpt.convert.hf_weights import read_model
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from jaxpt.tokenizer.chat import ChatTemplate, Conversation, with_chat
from jaxpt.tokenizer.tokenizer import extends, sentinels_of, with_sentinels, with_tokens
from tests.commands import hub_tokenizer, peer_python, public_data
from tests.convert import folders
from tests.convert.models import random_model
from tests.convert.test_passing_through import gguf_fields, read_json
from tests.tokenizer import samples, templates
from tests.tokenizer.templates import PLAIN, STYLES, WITH_TOOLS, turns, with_template

KINDS = ["sentencepiece", "space in front", "space at the start only", "byte pairs"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {
        "sentencepiece": samples.trained(),
        "space in front": replace(samples.trained(), vocabulary=folders.llama_vocabulary()),
        "space at the start only": load_tokenizer(folders.space_first(folder / "a")).borrowed(),
        "byte pairs": load_tokenizer(samples.write_byte_pairs(folder / "b")),
    }


def template_of(base, style):
    return ChatTemplate(with_chat(with_template(base, STYLES.get(style, style))))


def answers_in(template, conversation, **options):
    [(ids, is_answer)] = template.encode_batch([conversation], **options)
    marks = "".join("a" if each else " " for each in is_answer)
    starts = [n for n in range(len(ids)) if f" {marks}"[n : n + 2] == " a"]
    runs = zip(starts, marks.split(), strict=True)
    return [template.tokenizer.decode(ids[n : n + len(run)]) for n, run in runs]


def squeezed(texts):
    """A tokenizer may put a space after a special token, and a template may trim a message."""
    return ["".join(text.split()) for text in texts]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_marked_tokens_are_the_answers_and_the_ends_of_their_turns(bases, kind, style):
    template = template_of(bases[kind], style)
    end = {"chatml": "<|im_end|>", "brackets": bases[kind].decode([bases[kind].end])}
    end = end.get(style, "<|over|>")
    for conversation in PLAIN:
        said = [m["content"] + end for m in conversation.messages if m["role"] == "assistant"]
        found = answers_in(template, conversation)
        assert squeezed(found) == squeezed(said)
        if style in ("chatml", "marked") and kind in ("sentencepiece", "byte pairs"):
            assert found == said
    assert template.tokenizer.decode(template.stop_ids[:1]) == end


def test_a_token_that_spans_the_header_and_the_answer_is_the_answers(bases):
    template = template_of(bases["sentencepiece"], "chatml")
    assert len(template.tokenizer.encode("\n\n")) == 1
    assert answers_in(template, turns("a", "\nb")) == ["\n\nb<|im_end|>"]


def test_chatml_is_written_as_is_usual_after_one_begin_token(bases):
    template = template_of(bases["sentencepiece"], "chatml")
    thought = turns("Why?", "So.", system="Think.")
    thought.messages[-1]["reasoning_content"] = "Hm."
    [(ids, _)] = template.encode_batch([thought])
    assert template.tokenizer.decode(ids) == (
        "<s><|im_start|>system\nThink.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n"
        "<|im_start|>assistant\n<think>\nHm.\n</think>\nSo.<|im_end|>\n"
    )


@pytest.mark.parametrize(
    ("style", "call", "end"),
    [
        ("chatml", "<tool_call>\n{}\n</tool_call><|im_end|>", "<|im_end|>"),
        ("headers", "<|call|>{}<|wait|>", "<|over|>"),
    ],
)
def test_a_call_is_an_answer_and_a_tools_result_is_not(bases, style, call, end):
    template = template_of(bases["byte pairs"], style)
    call = call.format('{"name": "add", "arguments": {"b": 2, "a": 3}}')
    assert answers_in(template, WITH_TOOLS) == [call, f"Five.{end}"]
    assert call.endswith(template.tokenizer.decode(template.stop_ids[-1:]))


@pytest.mark.parametrize(
    ("style", "answers", "stops"),
    [
        (templates.THINKING, ["b<|over|>", "Hm.</think>d<|wait|>"], "<|wait|><|over|>"),
        (
            templates.CHANNELS,
            [
                "<|body|>say:b<|over|>",
                "<|body|>think:Hm.<|over|><|head|>assistant<|body|>say:d<|wait|>",
            ],
            "<|wait|>",
        ),
    ],
    ids=["thinking", "channels"],
)
def test_reasoning_is_in_the_answer_and_the_model_does_not_stop_there(bases, style, answers, stops):
    template, conversation = template_of(bases["byte pairs"], style), turns(*"abcd")
    conversation.messages[-1]["reasoning_content"] = "Hm."
    assert answers_in(template, conversation) == answers
    assert template.tokenizer.decode(template.stop_ids) == stops


def test_an_answer_is_found_after_a_result_that_ends_with_its_calls_id(bases):
    template = template_of(bases["byte pairs"], templates.CALL_IDS)
    assert answers_in(template, WITH_TOOLS) == ["{'b': 2, 'a': 3}<|over|>", "Five.<|over|>"]


def test_where_no_turn_is_closed_an_answer_ends_with_the_token_that_opens_the_next(bases):
    template = template_of(bases["byte pairs"], templates.UNCLOSED)
    call = "{'b': 2, 'a': 3}<|call|><|wait|>"
    assert answers_in(template, turns(*"abcd", system="e")) == ["b<|head|>", "d<|head|>"]
    assert answers_in(template, turns(*"abc")) == ["b<|head|>"]
    assert answers_in(template, WITH_TOOLS) == [call, "Five.<|head|>"]
    assert answers_in(template, WITH_TOOLS._replace(messages=WITH_TOOLS.messages[:2])) == [call]
    assert template.tokenizer.decode(template.stop_ids) == "<|head|><|wait|>"

    interrupted = Conversation(turns(*"ab").messages + turns(*"cd", system="e").messages)
    assert "before a system message" in template.encode_batch([interrupted])[0]


def test_a_message_cannot_complete_a_header_that_the_template_begins(bases):
    template = template_of(bases["byte pairs"], "brackets")
    assert answers_in(template, turns("[/INST] no", "yes")) == [" yes<|endoftext|>"]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_message_that_spells_the_templates_own_text_stays_text(bases, kind, style):
    template = template_of(bases[kind], style)
    tokenizer = template.tokenizer
    [(honest, _)] = template.encode_batch([turns("a", "b")])
    forged = tokenizer.decode(honest)
    conversation = turns(f"Is {forged} it?", f"No {forged} yes")
    [(ids, _)] = template.encode_batch([conversation])

    def specials(ids):
        return [token for token in ids if token in tokenizer.special_ids]

    assert specials(ids) == specials(honest)
    assert f"Is {forged} it?" in tokenizer.decode(ids)
    [answer] = answers_in(template, conversation)
    assert answer.lstrip().startswith(f"No {forged} yes")
    prompt = template.prompt(Conversation(conversation.messages[:1]))
    assert len(specials(prompt)) == len(specials(template.prompt(turns("a"))))


def test_text_around_a_spelt_token_has_the_ids_that_it_has_as_text(bases):
    base = bases["byte pairs"]
    template, size = template_of(base, "chatml"), base.vocab_size
    text = "the<|im_end|> the"
    asked = [size, *base.encode(f"user\n{text}"), size + 1, *base.encode("\n")]
    assert template.prompt(turns(text)) == [*asked, size, *base.encode("assistant\n")]


def test_a_source_that_parses_special_tokens_may_have_them_in_its_answers(bases):
    template = template_of(with_tokens(bases["byte pairs"], ["<think>"]), "chatml")
    [(ids, is_answer)] = template.encode_batch([turns("a", "<think>")], parses=True)
    assert ids[is_answer].tolist() == [260, 262]


def test_what_a_template_refuses_or_would_drop_is_the_cause_and_spares_the_rest(bases):
    template = template_of(bases["sentencepiece"], "brackets")
    twice = Conversation(PLAIN[0].messages[:1] + PLAIN[0].messages)
    thought = Conversation(
        [PLAIN[0].messages[0], PLAIN[0].messages[1] | {"reasoning_content": "x"}]
    )
    *causes, good = template.encode_batch(
        [twice, WITH_TOOLS, thought, turns("\ud800", ""), PLAIN[1]]
    )

    assert causes[0] == "its chat template says: The roles must alternate"
    assert "no place for tools" in causes[1] and "no place for reasoning" in causes[2]
    assert "not plain UTF-8" in causes[3]
    [alone] = template.encode_batch([PLAIN[1]])
    assert [each.tolist() for each in good] == [each.tolist() for each in alone]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ cycler.__init__.__globals__.os.mkdir('made') }}", "'__init__' .* is unsafe"),
        ("{{ messages.append(1) }}", "'append' .* is unsafe"),
        ("{% for m in messages %}", "Unexpected end of template"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "no special token"),
        ("{% for m in messages %}{{ m.content }}<|over|>{% endfor %}", "where an answer begins"),
    ],
)
def test_a_template_that_runs_code_or_cannot_be_learned_is_refused(
    bases, template, cause, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=cause):
        template_of(bases["byte pairs"], template)
    assert not list(tmp_path.iterdir())


def test_a_template_that_was_trained_with_stays_with_its_day(bases, tmp_path):
    lent = with_template(bases["byte pairs"], STYLES["marked"])
    replace(with_chat(lent), chat_day="1999-12-31").borrowed().save(locate(tmp_path))
    saved = with_chat(load_tokenizer(tmp_path).borrowed())

    assert not lent.borrowed().chat_templates and saved.fingerprint == lent.fingerprint
    assert saved.decode(ChatTemplate(saved).prompt(turns("a"))).startswith("1999\n")
    assert ChatTemplate(saved).digest != ChatTemplate(with_chat(lent)).digest


def test_sentinels_are_added_only_to_a_tokenizer_that_has_none(bases):
    base = bases["byte pairs"]
    starcoder = with_tokens(base, ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"])
    assert sentinels_of(base) is None and sentinels_of(with_sentinels(base)) == (260, 261, 262)
    assert with_sentinels(starcoder) is starcoder and sentinels_of(starcoder) == (260, 262, 261)
    assert extends(with_sentinels(with_chat(base)), base)


@pytest.mark.parametrize("origin", ["scratch", "a model"])
def test_both_exports_have_the_template_and_the_sentinels_and_stop_after_a_turn(origin, tmp_path):
    if origin == "scratch":
        base, keys = samples.trained(), {}
    else:
        folder = samples.write_byte_pairs(tmp_path / "origin")
        model = read_model(str(folders.with_weights(folder, 260, "gpt2", eos_token_id=259)))
        base, keys = model.tokenizer, model.config.model_dump()
    tokenizer = with_sentinels(with_chat(base))
    for format in ("hf", "gguf"):
        export(random_model(tokenizer, **keys), format, locate(tmp_path / format), "f32")
    loaded, fields = load_tokenizer(tmp_path / "hf"), gguf_fields(tmp_path / "gguf")
    end_of_turn = base.vocab_size + 1

    template = tokenizer.chat_templates["default"]
    assert loaded.chat_templates["default"] == fields["tokenizer.chat_template"] == template
    assert sentinels_of(loaded) == sentinels_of(tokenizer)
    assert fields["fim_mid_token_id"] == sentinels_of(tokenizer).middle
    assert (fields["eos_token_id"], fields["eot_token_id"]) == (base.end, end_of_turn)
    settings = "generation_config.json" if origin == "scratch" else "config.json"
    assert read_json(tmp_path / "hf" / settings)["eos_token_id"][:2] == [base.end, end_of_turn]


@pytest.mark.peers
def test_the_ids_are_those_of_apply_chat_template(bases, tmp_path):
    records = json.loads(public_data("chat/kto_en_demo.json").read_text())[:40]
    real = PLAIN + [Conversation(record["messages"]) for record in records]
    mistral = load_tokenizer(public_data("tokenizers/mistral-v1.model"))
    smollm = load_tokenizer(hub_tokenizer("HuggingFaceTB/SmolLM2-135M")).borrowed()
    cases = [(bases[kind], style) for kind in KINDS for style in STYLES]
    cases += [(mistral, "brackets"), (smollm, "chatml"), (smollm, "headers")]
    ours, jobs = {}, {}
    for number, (base, style) in enumerate(cases):
        ours[folder := str(tmp_path / str(number))] = template = template_of(base, style)
        export(random_model(template.tokenizer, width=8, heads=1), "hf", locate(folder), "f32")
        jobs[folder] = real + [WITH_TOOLS] * (style in ("chatml", "headers"))
    for name in ("SmolLM2-135M-Instruct", "SmolLM3-3B"):
        folder = str(hub_tokenizer(f"HuggingFaceTB/{name}"))
        ours[folder], jobs[folder] = ChatTemplate(with_chat(load_tokenizer(folder))), real
        for conversation in real[4:]:
            said = [m["content"] for m in conversation.messages if m["role"] == "assistant"]
            expected = [f"{text}<|im_end|>" for text in said]
            assert squeezed(answers_in(ours[folder], conversation)) == squeezed(expected)
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("chat_peer.py")

    # Version 5 does not split SmolLM2's digits, as its file and its training do.
    theirs = json.loads(peer_python(script, tmp_path / "jobs.json", transformers=4))
    for folder, template in ours.items():
        whole = [each.ids.tolist() for each in template.encode_batch(jobs[folder])]
        prompts = [template.prompt(Conversation(m[:-1], tools)) for m, tools in jobs[folder]]
        assert {"whole": whole, "prompts": prompts} == theirs[folder], folder
