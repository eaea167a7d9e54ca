import random
import struct

import numpy as np
import pytest

from jaxpt.config.data import SourceConfig
from jaxpt.corpus.sources import open_source, tokenizer_for
from jaxpt.errors import UserError
from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer, train_tokenizer
from tests.corpus.stores import END, prose, write_byte_tokenizer

DOCUMENTS = [[*text, END] for text in (b"Gallia est", b"omnis", b"divisa")]


def write(name, *parts):
    locate(name).write_bytes(b"".join(bytes(part) for part in parts))
    return name


def flat(documents, dtype):
    return np.concatenate(documents).astype(dtype).data


def megatron(sequences, name="a", dtype="<u2", boundaries=None):
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = ((lengths.cumsum() - lengths) * np.dtype(dtype).itemsize).astype("<i8")
    boundaries = np.array(boundaries or range(len(lengths) + 1), "<i8")
    code = {"<u2": 8, "<i4": 4}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(boundaries))
    write(f"{name}.idx", header, lengths.data, pointers.data, boundaries.data)
    return write(f"{name}.bin", flat(sequences, dtype))


def datatrove(documents, dtype="<u2", tokenizer=None):
    write("a.ds.index", np.cumsum([len(ids) for ids in documents], dtype="<u8").data)
    if tokenizer:
        write("a.ds.metadata", f"{tokenizer}|2\n24\n24 T".encode())
    return write("a.ds", flat(documents, dtype))


def llmc(documents, name="a.bin", magic=20240520, dtype="<u2"):
    ids = flat(documents, dtype)
    return write(name, struct.pack("<3i", magic, 1, len(ids)).ljust(1024, b"\0"), ids)


WRITERS = {
    "megatron": megatron,
    "megatron int32": lambda documents: megatron(documents, dtype="<i4"),
    "megatron remote": lambda documents: megatron(documents, "memory://megatron/a"),
    "datatrove": datatrove,
    "datatrove uint32": lambda documents: datatrove(documents, "<u4"),
    "llm.c": llmc,
    "llm.c uint32": lambda documents: llmc(documents, magic=20240801, dtype="<u4"),
    "nanoGPT": lambda documents: write("train.bin", flat(documents, "<u2")),
    "nanoGPT uint32": lambda documents: write("train.bin", flat(documents, "<u4")),
    "nanoGPT int64": lambda documents: write("train.bin", flat(documents, "<i8")),
}


@pytest.fixture
def opened(here, bytewise, cache):
    return lambda path, tokenizer=bytewise, **options: open_source(
        SourceConfig(path=path, **options), tokenizer, cache
    )


@pytest.mark.parametrize("kind", WRITERS)
def test_any_range_is_read_in_place_with_its_boundaries(kind, opened, cache, messages):
    draw = random.Random(0)
    lengths = [10, *(draw.choice([1, 3]) for _ in range(5000)), 90_000, *[40] * 3000]
    bodies = [list(b"Gallia est"), *(draw.choices(range(128), k=length) for length in lengths[1:])]
    documents = [[END, *body] if "llm.c" in kind else [*body, END] for body in bodies]
    path = WRITERS[kind](documents)

    store = opened(path)

    ids, starts = np.concatenate(documents), np.cumsum([0, *map(len, documents[:-1])])
    for low in [0, len(ids) - 1, *draw.sample(range(len(ids)), 60), *starts[1020:1028]]:
        high = min(low + draw.choice([1, 2, 50, 20_000]), len(ids))
        inside = starts[(low <= starts) & (starts < high)].tolist()
        assert np.array_equal(store.read(low, high), ids[low:high])
        assert store.starts(low, high).tolist() == inside
        origins = store.locations(low, high)
        assert origins == [(origins[0].file, None)] * len({low, *inside})
    assert origins[0].file.endswith(path)
    assert store.tokens == len(ids)
    assert "Gallia est" in messages.text
    assert not list(cache.iterdir())


@pytest.mark.parametrize("path", ["a", "a.idx", "a.bin", "a.*", "."])
def test_a_megatron_pair_goes_by_any_of_its_names(path, opened):
    megatron(DOCUMENTS)

    assert opened(path).starts(0, 24).tolist() == [0, 11, 17]


def test_sentences_and_empty_documents_start_no_document(opened):
    store = opened(megatron([[1, 2], [3, END], [4], [5, END]], boundaries=[0, 2, 2, 4]))

    assert store.starts(0, 7).tolist() == [0, 4]


def test_an_llmc_folder_is_one_stream_without_its_validation_shard(opened, messages):
    llmc([[END, 1, 2, END, 3]], "web_train_000001.bin")
    llmc([[4, END, 5]], "web_train_000002.bin")
    llmc([[END, 6]], "web_val_000000.bin")

    store = opened(".")

    assert store.read(0, store.tokens).tolist() == [END, 1, 2, END, 3, 4, END, 5]
    assert store.starts(0, 8).tolist() == [0, 3, 6]
    assert [origin.file[-5] for origin in store.locations(0, 8)] == ["1", "1", "2"]
    assert "web_val_000000.bin" in messages.text


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_disagrees_with_its_index_is_refused(kind, opened):
    path = WRITERS[kind](DOCUMENTS)
    write(path, locate(path).read_bytes()[: -1 if "nanoGPT" in kind else -4])

    with pytest.raises(UserError, match="bytes, but should have"):
        opened(path)


@pytest.mark.parametrize("kept", [0, 20, -8])
def test_a_cut_megatron_index_is_refused(kept, opened):
    megatron(DOCUMENTS)
    write("a.idx", locate("a.idx").read_bytes()[:kept])

    with pytest.raises(UserError, match=r"a\.idx: .*Restore it"):
        opened("a.bin")


@pytest.mark.parametrize("stray", [257, -1])
def test_an_id_outside_the_vocabulary_is_refused_on_opening(stray, opened):
    with pytest.raises(UserError, match=f"{stray}.*the tokenizer has 257 tokens"):
        opened(megatron([*DOCUMENTS, [stray, END]], dtype="<i4"))


def test_a_stray_id_that_the_samples_miss_is_refused_when_it_is_read(opened):
    ids = np.full(10_000_000, END, "<u2")
    ids[100_000] = 300
    store = opened(write("train.bin", ids.data))

    with pytest.raises(UserError, match="to 300, but the tokenizer has 257"):
        store.read(99_000, 101_000)


def test_another_tokenizers_separator_is_refused_and_none_at_all_is_a_warning(opened, messages):
    with pytest.raises(UserError, match="their documents end with id 2"):
        opened(megatron([[*ids[:-1], 2] for ids in DOCUMENTS]))
    with pytest.raises(UserError, match=r"separator \(id 256\) is not among"):
        opened(llmc([[2, 97, 98]], "b.bin"))

    assert opened(datatrove([list(b"a.b."), list(b"c."), list(b"d.")])).tokens == 8
    assert "will not learn to end a text" in messages.text


def test_the_tokenizer_that_datatrove_names_is_compared(opened, here, messages):
    opened(datatrove(DOCUMENTS, tokenizer=write_byte_tokenizer(here / "copy")))
    assert "could not be compared" not in messages.text
    opened(datatrove(DOCUMENTS, tokenizer=here / "gone"))
    assert "gone, which could not be compared" in messages.text

    with pytest.raises(UserError, match=r"was made with .*other"):
        opened(datatrove(DOCUMENTS, tokenizer=write_byte_tokenizer(here / "other", unused=5)))


def test_bare_ids_need_a_name_or_a_format_that_says_so(opened, cache):
    for name in ("a.bin", "ids.u16", "train.bin"):
        write(name, flat(DOCUMENTS, "<u2"))
    write("meta.pkl", b"never unpickled")

    assert opened("a.bin", format="nanogpt").tokens == opened("ids.u16", format="nanogpt").tokens
    with pytest.raises(UserError, match="character ids"):
        opened("train.bin")
    locate("meta.pkl").unlink()
    with pytest.raises(UserError, match=r"no header and no .idx"):
        opened("a.bin")
    with pytest.raises(UserError, match="no tokenizer can be trained"):
        tokenizer_for([SourceConfig(path="train.bin")], 400, cache)


def test_wide_ids_are_known_when_they_need_their_width(opened, here):
    tokenizer = load_tokenizer(write_byte_tokenizer(here / "wide", unused=70_000))
    ids = [97, 66_000, 98, tokenizer.end]

    assert opened(write("train.bin", flat([ids], "<u4")), tokenizer).read(0, 4).tolist() == ids


def test_a_held_out_pair_is_read_only_if_it_is_named_or_alone(opened, here):
    (here / "alone").mkdir()
    (here / "all").mkdir()
    llmc([[END, 6]], "alone/web_val_000000.bin")
    for name, document in zip(["train", "valid", "test"], DOCUMENTS, strict=True):
        megatron([document], f"all/{name}_text_document")

    assert [opened(path).tokens for path in ("all", "all/test_text_document", "alone")] == [
        11,
        7,
        2,
    ]


def test_a_stray_binary_file_does_not_turn_a_folder_of_text_into_tokens(opened):
    write("a.txt", b"text")
    write("weights.bin", b"\0\0")

    assert opened(".").read(0, 5).tolist() == [*b"text", END]


def test_tokens_are_framed_if_their_documents_have_both_marks(opened, here):
    settings = {"add_bos_token": True, "bos_token": "unused0"}
    tokenizer = load_tokenizer(write_byte_tokenizer(here / "framing", 1, settings))

    assert opened(megatron([[256, 1, 257], [256, 2, 257]]), tokenizer).framed
    assert not opened(megatron([[256, 1, 257], [2, 257]]), tokenizer).framed
    assert not opened(megatron([[256, 1, 257], [256, 2]]), tokenizer).framed
    assert not opened(megatron(DOCUMENTS)).framed


def test_the_fingerprint_follows_the_tokens_and_not_their_place(opened):
    first = opened(megatron(DOCUMENTS)).fingerprint

    assert opened(megatron(DOCUMENTS, "moved")).fingerprint == first
    assert opened(megatron(DOCUMENTS[::-1])).fingerprint != first


def test_ids_of_characters_or_of_another_tokenizer_are_refused(opened):
    text = " ".join(prose(100, 20))
    ours, other = (train_tokenizer(prose(300, 20, seed), 600) for seed in (0, 1))
    characters = np.unique(list(text), return_inverse=True)[1] + 300

    assert opened(write("train.bin", flat([ours.encode(text)], "<u2")), ours).tokens > 1000
    for ids in (characters, other.encode(text)):
        with pytest.raises(UserError, match=r"these ids are not as .* would give them"):
            opened(write("train.bin", flat([ids, [ours.end]], "<u2")), ours)
