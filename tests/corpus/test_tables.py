import csv
import gzip
import io

import pyarrow as pa
import pyarrow.feather
import pytest

from jaxpt.config.data import ReadOptions
from jaxpt.corpus import readers
from jaxpt.corpus.documents import read_documents
from jaxpt.corpus.index import index_corpus
from jaxpt.corpus.listing import list_files
from jaxpt.errors import UserError
from jaxpt.system.files import locate
from tests.corpus.layouts import arrow_stream
from tests.corpus.stores import jsonl, read, write

TEXTS = ["Gallia, est; omnis", 'dīvīsa\n\n"in"\tpartēs', " trēs | 3 ", "007", "NA"]

pytestmark = pytest.mark.usefixtures("here")


def sheet(names=("id", "text"), texts=TEXTS, **dialect):
    saved = io.StringIO()
    rows = [[text if "ext" in name else "1,5" for name in names] for text in texts]
    csv.writer(saved, **dialect).writerows([names, *rows])
    return saved.getvalue().encode()


SAVED = {
    "plain.csv": sheet(lineterminator="\n"),
    "bom, text first.CSV": b"\xef\xbb\xbf" + sheet(["text", "id"]),
    "semicolons.csv": sheet(["a, b, c", "text"], delimiter=";"),
    "hinted.csv": b"sep=;\r\n" + sheet(delimiter=";"),
    "all quoted.csv": sheet(quoting=csv.QUOTE_ALL),
    "crlf within.csv": sheet(lineterminator="\n").replace(b"\n", b"\r\n"),
    "old mac.csv": sheet(lineterminator="\r"),
    "one column.csv": sheet(["text"]),
    "one column, semicolons.csv": sheet(["text"], delimiter=";"),
    "empty rows.csv": b",\r\n\r\n" + sheet() + b",\r\n\r\n",
    "titled.csv": b'Export,\r\n"Made on 1 May, by me",\r\n,\r\n' + sheet(),
    "titled.tsv": b'The "Gallic" war\n\n' + sheet(delimiter="\t"),
    "capital.csv": sheet(["id", "Text "]),
    "joined.csv": sheet(texts=TEXTS[:2]) + b"\xef\xbb\xbf" + sheet(texts=TEXTS[2:]),
    "tabs.tsv": sheet(delimiter="\t"),
    "packed.csv.gz": gzip.compress(sheet()),
    "packed.tsv.gz": gzip.compress(sheet(delimiter="\t")),
    "stream.arrow": arrow_stream(TEXTS),
    "unnamed": arrow_stream(TEXTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_its_text_column_however_it_was_saved(name):
    write(f"corpus/{name}", SAVED[name])
    write("corpus/z.txt", b"last")

    assert read(f"corpus/{name}") == TEXTS
    assert read("corpus") == [*TEXTS, "last"]


def test_a_value_that_spells_the_key_does_not_make_the_rows_above_it_titles():
    with pytest.raises(UserError, match=r"a.csv:1: .*among: kind, body"):
        read(write("a.csv", b"kind,body\nverse,a\ntext,b\nverse,c\n"))


def test_an_empty_table_holds_no_document():
    assert read(write("a.csv", b""), write("b.csv", sheet())) == TEXTS


def test_a_field_may_be_longer_than_a_block():
    texts = ["a line\n" * 400_000, "short"]

    assert read(write("a.csv", sheet(texts=texts))) == texts


def test_a_space_after_each_comma_is_not_text_if_the_heading_has_it_too():
    assert read(write("a.csv", b'id, text\n1, "a, b"\n2, c\n')) == ["a, b", "c"]


def test_quotes_are_text_in_a_tsv_that_does_not_escape_them():
    texts = ['"Veni," he said.', '"vidi', 'vici"']
    rows = "\n".join(["id\ttext", *(f"1\t{text}" for text in texts)]).encode()

    assert read(write("a.tsv", rows)) == read(write("b.tsv", b"A title\n" + rows)) == texts


@pytest.mark.parametrize(
    ("row", "cause"),
    [(b"1,a,b", "has 3 fields"), (b"a", "has 1 fields"), (b"1,it\x92s", "0x92 is not UTF-8")],
)
def test_a_bad_row_is_named_by_its_line_or_passed_over(row, cause):
    write("a.csv", b'\nid,text\n1,"a\nb"\n' + row + b"\n2,c\n")

    with pytest.raises(UserError, match=f"a.csv:5: .*{cause}"):
        read("a.csv")
    assert read("a.csv", max_bad=1) == ["a\nb", "c"]


def test_an_open_quote_stops_the_job_since_it_swallows_other_rows():
    with pytest.raises(UserError, match=r"a.csv:3: this row's quotes do not pair up"):
        read(write("a.csv", b'id,text\n1,a\n2,"b\n3,c\n'), max_bad=10)


def test_a_table_without_the_column_lists_its_own_and_each_way_out_works():
    write("corpus/a.csv", b"id;body\n1;a\n")

    with pytest.raises(UserError, match=r"a.csv:1: .*among: id, body.*format to text"):
        read("corpus")
    assert read("corpus", text_key="body") == ["a"]
    assert read("corpus", format="text", split="line") == ["id;body", "1;a"]
    assert read(write("export.txt", b"id\ttext\n1\ta\n"), format="tsv") == ["a"]


def test_labels_and_a_second_copy_beside_the_text_are_skipped(messages):
    write("corpus/train.jsonl", jsonl(TEXTS))
    write("corpus/train.csv", sheet())
    write("corpus/labels.csv", b"file,author\n")

    assert read("corpus") == TEXTS
    assert "corpus/labels.csv, corpus/train.csv" in messages.text


def test_a_feather_file_is_read_and_a_cut_one_is_refused():
    pyarrow.feather.write_feather(pa.table({"text": TEXTS}), "a.feather", chunksize=2)

    assert read("a.feather") == TEXTS
    for whole in (locate("a.feather").read_bytes(), arrow_stream(TEXTS)):
        with pytest.raises(UserError, match=r"cut.arrow: is damaged"):
            read(write("cut.arrow", whole[:-30]))


@pytest.mark.parametrize("compression", ["lz4", "zstd", "uncompressed"])
@pytest.mark.parametrize("kind", ["string", "large_string", "binary", "string_view"])
def test_a_feather_file_gives_the_text_that_was_written_behind_columns_of_any_type(
    kind, compression
):
    texts = [None if n % 7 == 3 else f"{n} " + "dīvīsa " * (n % 40) for n in range(300)]
    texts[100:200] = [""] * 100
    views = pa.array(["a view that is not inlined " * 100] * 300, pa.string_view())
    columns = {
        "nothing": pa.nulls(300),
        "views": views,
        "coded": pa.array(["a", "b", None] * 100).dictionary_encode(),
        "nested": pa.StructArray.from_arrays([pa.array([[1, 2]] * 300), views], ["a", "b"]),
        "either": pa.UnionArray.from_sparse(pa.array([0] * 300, "int8"), [pa.array(texts)]),
        "text": pa.array(texts).cast(kind),
        "later": views,
    }
    pyarrow.feather.write_feather(pa.table(columns), "a.feather", compression, chunksize=100)

    assert read("a.feather", max_bad=texts.count(None)) == list(filter(None, texts))
    with pytest.raises(UserError, match=r'a.feather:4: "text" is null'):
        read("a.feather")


def test_a_feather_files_batch_is_not_held_whole():
    pyarrow.feather.write_feather(pa.table({"text": ["word " * 2000] * 2000}), "a.feather")
    options, before = ReadOptions(), pa.total_allocated_bytes()
    documents = read_documents(index_corpus(list_files(["a.feather"]), options).spans, options)
    held = [pa.total_allocated_bytes() - before for _ in documents]

    assert len(held) == 2000 and max(held) < 10_000_000  # Half of the text.


def test_a_saved_dataset_dict_gives_its_training_split():
    write("saved/dataset_dict.json", b'{"splits": ["train", "test"]}')
    for split, texts in {"train": TEXTS, "test": ["held out"]}.items():
        write(f"saved/{split}/data-00000-of-00001.arrow", arrow_stream(texts))
        write(f"saved/{split}/cache-0123456789abcdef.arrow", arrow_stream(["mapped"]))
        write(f"saved/{split}/state.json", b'{\n  "_split": null\n}')
        write(f"saved/{split}/dataset_info.json", b'{\n  "citation": ""\n}')

    assert read("saved") == read("saved/train") == TEXTS
    assert read("saved/test") == ["held out"]


def test_a_stream_that_is_cut_between_batches_is_refused():
    whole = arrow_stream(TEXTS)
    for end in (whole.rindex(b"\xff" * 4, 0, -8), -8):
        with pytest.raises(UserError, match=r"a.arrow: is damaged: it is cut short"):
            read(write("a.arrow", whole[:end]))


def test_a_shard_that_a_saved_dataset_lists_must_be_there():
    write("d/a.arrow", arrow_stream(TEXTS))
    write("d/dataset_info.json", b"{}")
    write("d/state.json", b'{"_data_files": [{"filename": "a.arrow"}, {"filename": "b.arrow"}]}')

    with pytest.raises(UserError, match=r"state.json: lists b.arrow, which is missing"):
        read("d")


def test_a_dictionary_of_string_views_is_text_and_two_text_columns_are_refused():
    coded = pa.DictionaryArray.from_arrays([1, 0] * 50, pa.array(["a", "b"], pa.string_view()))
    twice = pa.Table.from_arrays([pa.array(TEXTS)] * 2, ["text", "text"])
    for name, table in {"coded": pa.table({"id": range(100), "text": coded}), "two": twice}.items():
        with pa.ipc.new_file(f"{name}.arrow", table.schema) as file:
            file.write_table(table)

    assert read("coded.arrow") == ["b", "a"] * 50
    with pytest.raises(UserError, match='more than one column is called "text"'):
        read("two.arrow")


def test_a_tsv_of_one_column_may_have_plain_quotes_and_lines_that_they_join_are_ambiguous():
    assert read(write("a.tsv", b'text\n"In," she said.\nYes.')) == ['"In," she said.', "Yes."]

    with pytest.raises(UserError, match=r"b.tsv:3: closes a quote.*format to csv"):
        read(write("b.tsv", b'text\n"a\nb"\n'))
    assert read("b.tsv", format="csv") == ["a\nb"]


def test_a_value_over_the_limit_is_refused_for_its_size(monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_BYTES", 1 << 20)
    before = csv.field_size_limit(1 << 20)
    try:
        with pytest.raises(UserError, match=r"a.csv:2: a value in this row is over 1 MiB"):
            read(write("a.csv", sheet(texts=["a long line of words\n" * 60_000])))
    finally:
        csv.field_size_limit(before)
