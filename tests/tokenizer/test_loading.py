import json
import pickle
import struct

import pytest

from jaxpt.errors import UserError
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from tests.tokenizer.samples import (
    BPE_PIECES,
    MERGES,
    awkward_texts,
    trained,
    write_byte_pairs,
    write_word_pieces,
)

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def added(token, piece, special=True):
    return {"id": token, "content": piece, "special": special, **FLAGS}


def write_json(folder, model=None, **changes):
    """The vocabulary of `write_byte_pairs`, as a tokenizer.json."""
    vocab = {piece: token for token, piece in enumerate(BPE_PIECES)}
    spec = {
        "version": "1.0",
        "added_tokens": [added(259, "<|endoftext|>")],
        "pre_tokenizer": BYTE_LEVEL | {"use_regex": True},
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": list(map(" ".join, MERGES))},
    }
    spec["model"] |= model or {}
    (folder / "tokenizer.json").write_text(json.dumps(spec | changes, indent=3))
    return str(folder / "tokenizer.json")


def pieces(tokenizer, text):
    return [tokenizer.vocabulary.pieces[token] for token in tokenizer.encode(text)]


def test_byte_pairs_give_back_any_text_and_keep_a_spelt_marker_as_text(tmp_path):
    tokenizer = load_tokenizer(str(write_byte_pairs(tmp_path)))

    assert (tokenizer.begin, tokenizer.end, tokenizer.mask) == (None, 259, None)
    assert tokenizer.encode("a\nb the") == [64, 198, 65, 258]
    for text in awkward_texts(300, extra=["<|endoftext|>", " the"]):
        ids = tokenizer.encode(text)
        assert 259 not in ids
        assert tokenizer.decode([*ids, 259]) == text + "<|endoftext|>"
        assert tokenizer.token_bytes[[*ids, 259]].sum() == len(text.encode())


def test_bytes_that_a_vocabulary_would_drop_are_counted(tmp_path):
    assert load_tokenizer(str(write_byte_pairs(tmp_path))).count_lost("ax\nx") == 0

    write_byte_pairs(tmp_path, [piece for piece in BPE_PIECES if piece not in ("Ċ", "x")])
    tokenizer = load_tokenizer(str(tmp_path))
    assert (len(tokenizer.encode("ax\nx")), tokenizer.count_lost("ax\nx")) == (1, 3)


def test_one_vocabulary_has_one_fingerprint_in_every_form(tmp_path):
    bare = load_tokenizer(str(write_byte_pairs(tmp_path / "bare")))
    bare.save(locate(tmp_path / "run" / "tokenizer"))
    bare.save(locate("memory://bucket/tokenizer"))
    names = [write_json(tmp_path), str(tmp_path / "run"), "memory://bucket/tokenizer"]
    forms = [bare, pickle.loads(pickle.dumps(bare)), *map(load_tokenizer, names)]

    assert len({form.fingerprint for form in forms}) == 1


def test_fingerprints_stay_the_same_from_release_to_release(tmp_path):
    """Stored tokens and runs hold them."""
    tokenizers = [write_byte_pairs(tmp_path / "a"), write_word_pieces(tmp_path / "b", ["Roma"])]

    assert [load_tokenizer(str(t)).fingerprint[:12] for t in tokenizers] == [
        "988f1e8f1ffb",
        "9712be1446af",
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"merges": ["Ġ t", "h e", "Ġt he"]}},
        {"normalizer": {"type": "Lowercase"}},
        {"pre_tokenizer": BYTE_LEVEL | {"use_regex": False}},
        {"added_tokens": [added(259, "<|endoftext|>"), added(260, "rosa", special=False)]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_whatever_changes_the_ids_changes_the_fingerprint(tmp_path, change):
    before = load_tokenizer(write_json(tmp_path)).fingerprint

    assert load_tokenizer(write_json(tmp_path, **change)).fingerprint != before


def test_its_own_truncation_padding_and_dropout_never_alter_the_text(tmp_path):
    path = write_json(
        tmp_path,
        model={"dropout": 0.9},
        truncation={"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        padding={"strategy": {"Fixed": 8}, "direction": "Right", "pad_to_multiple_of": None}
        | {"pad_id": 0, "pad_type_id": 0, "pad_token": "!"},
    )

    batch = load_tokenizer(path).encode_batch([" the" * 20, " the"])

    assert [list(ids) for ids in batch] == [[258] * 20, [258]]


def test_the_size_counts_added_tokens(tmp_path):
    tokens = [added(259, "<|endoftext|>"), added(260, "rosā", special=False)]
    tokenizer = load_tokenizer(write_json(tmp_path, added_tokens=tokens))

    assert (tokenizer.vocab_size, tokenizer.encode("rosā")) == (261, [260])
    assert tokenizer.token_bytes[260] == 5


def test_a_unigram_model_does_not_find_its_special_tokens_in_text(tmp_path):
    vocab = [["<unk>", 0.0], ["</s>", 0.0], *([letter, -5.0] for letter in "</s>")]
    spec = {"version": "1.0", "added_tokens": [added(0, "<unk>"), added(1, "</s>")]}
    spec["model"] = {"type": "Unigram", "unk_id": 0, "vocab": vocab}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    tokenizer = load_tokenizer(str(tmp_path))

    assert (tokenizer.encode("</s>"), tokenizer.end) == ([2, 3, 4, 5], 1)


def test_a_missing_end_token_is_asked_for_and_then_kept(tmp_path):
    folder = str(write_byte_pairs(tmp_path / "own", [*BPE_PIECES[:-1], "<stop>"]))

    with pytest.raises(UserError, match=r"Set tokenizer\.end_token.*<stop>"):
        load_tokenizer(folder)
    with pytest.raises(UserError, match="end token '</s>' is not in the vocabulary"):
        load_tokenizer(folder, "</s>")
    load_tokenizer(folder, "<stop>").save(locate(tmp_path / "saved"))
    assert load_tokenizer(str(tmp_path / "saved")).end == 259


@pytest.mark.parametrize(("adds", "begin"), [(True, 260), (False, None)])
def test_the_settings_name_the_begin_and_end_tokens(tmp_path, adds, begin):
    write_byte_pairs(tmp_path, [*BPE_PIECES, "<go>", "<stop>"])
    settings = {"add_bos_token": adds, "bos_token": "<go>", "eos_token": {"content": "<stop>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(str(tmp_path))

    assert (tokenizer.begin, tokenizer.end) == (begin, 261)


@pytest.mark.parametrize(
    ("words", "settings", "expected"),
    [
        (["roma", "rōma", "Rōma"], None, "Rōma"),
        (["roma", "rōma"], None, "rōma"),
        (["roma"], None, "roma"),
        (["roma", "rōma", "Rōma"], {"do_lower_case": True}, "roma"),
        (["roma", "rōma", "Rōma"], {"do_lower_case": True, "strip_accents": False}, "rōma"),
    ],
)
def test_a_vocab_txt_keeps_the_capitals_and_accents_it_has(tmp_path, words, settings, expected):
    write_word_pieces(tmp_path, words)
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(str(tmp_path / "vocab.txt"))

    assert pieces(tokenizer, "Rōma") == [expected]
    assert (tokenizer.begin, tokenizer.end, tokenizer.mask) == (2, 3, 4)


def test_the_casing_taken_from_a_bare_vocab_txt_is_stated(tmp_path, messages):
    load_tokenizer(str(write_word_pieces(tmp_path, ["roma"])))

    assert "capitals are lowered and accents are stripped" in messages.text


@pytest.mark.parametrize(
    "write", [write_byte_pairs, lambda folder: write_word_pieces(folder, ["Roma", "\u2028", "##e"])]
)
def test_files_as_windows_saves_them_give_the_same_tokenizer(tmp_path, write):
    clean = load_tokenizer(str(write(tmp_path))).fingerprint
    for path in list(tmp_path.iterdir()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
        path.rename(path.with_name(path.name.upper()))

    assert load_tokenizer(str(tmp_path)).fingerprint == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.model", b"", "not a whole sentencepiece model"),
        ("a.model", b"version https://git-lfs", "not a whole sentencepiece model"),
        ("a.gguf", b"GGUF\x03\0\0\0", "cut short"),
        ("a.gguf", b"GGUF" + struct.pack("<I3QIIQ", 3, 0, 1, 0, 9, 6, 2**60), "a list of"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 1000000000}}}', "ids have no token"),
        ("tokenizer.json", b'{\n"model": ', r"tokenizer\.json:2: invalid JSON"),
        ("tokenizer.json", b'{"layers": 2}', "not a tokenizer"),
        ("tokenizer.json", b'{"model": {"type": "Mine", "vocab": {"a": 0}}}', "tokenizers .* says"),
        ("vocab.json", b"{}", r"merges\.txt is not beside it"),
        ("vocab.txt", b"[UNK]\n\nroma", r"vocab\.txt:2: a blank line"),
        ("vocab.txt", b"Gallia est", r"no \[UNK\]"),
        ("notes.md", b"", "holds no tokenizer"),
        ("jaxpt_tokenizer.json", b'{"format_version": 2}', "Upgrade jaxpt"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(UserError, match=message):
        load_tokenizer(str(tmp_path))


def test_a_folder_of_several_tokenizers_is_not_guessed_at(tmp_path):
    for name in ("latin.model", "greek.model"):
        (tmp_path / name).write_bytes(trained().vocabulary.content)

    with pytest.raises(UserError, match=r"several tokenizers \(greek\.model, latin\.model\)"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize("name", ["latin.model", "runs/latni", "./latin", "a/b/c", "latin/"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, name):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)

    with pytest.raises(UserError, match=r"no such file or folder\.$"):
        load_tokenizer(name)


@pytest.mark.parametrize(
    ("token", "message"),
    [("9", "makes 'rosa' token 9, but it would be 6"), ("null", "gives 'rosa' the id None")],
)
def test_an_added_token_with_a_wrong_id_is_refused_by_its_file(tmp_path, token, message):
    (write_word_pieces(tmp_path, ["roma"]) / "added_tokens.json").write_text(f'{{"rosa": {token}}}')

    with pytest.raises(UserError, match=rf"added_tokens\.json {message}"):
        load_tokenizer(str(tmp_path))


def test_an_id_written_with_a_point_is_the_same_id(tmp_path):
    def fingerprint(token):
        (tmp_path / "added_tokens.json").write_text(json.dumps({"rosa": token}))
        return load_tokenizer(str(write_word_pieces(tmp_path, ["roma"]))).fingerprint

    assert fingerprint(6.0) == fingerprint(6)


def test_another_programs_config_beside_a_tokenizer_is_no_obstacle(tmp_path):
    (write_byte_pairs(tmp_path) / "config.json").write_text("// mine")

    assert load_tokenizer(str(tmp_path)).end == 259


def test_merges_that_are_cut_short_are_refused_and_so_is_an_id_in_quotes(tmp_path):
    merges = (write_byte_pairs(tmp_path) / "merges.txt").read_bytes()
    (tmp_path / "merges.txt").write_text("")
    with pytest.raises(UserError, match=r"merges.txt: is cut short: no merge makes Ġ"):
        load_tokenizer(str(tmp_path))

    (tmp_path / "merges.txt").write_bytes(merges)
    vocab = json.loads((tmp_path / "vocab.json").read_bytes())
    (tmp_path / "vocab.json").write_text(json.dumps(vocab | {"a": "97"}))
    with pytest.raises(UserError, match="has the id '97', which is not a whole number"):
        load_tokenizer(str(tmp_path))
