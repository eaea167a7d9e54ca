import glob
import os
from itertools import permutations

import pytest

from jaxpt.config.data import SourceConfig
from jaxpt.corpus.listing import list_files, report
from jaxpt.corpus.sources import open_source, tokenizer_for
from jaxpt.errors import UserError
from jaxpt.system.files import locate
from tests.corpus.stores import jsonl, prose, read, rules_of, write


@pytest.fixture(autouse=True)
def _nothing_said_yet(here):
    report.cache_clear()


def make(*names, root="d"):
    for name in names:
        write(f"{root}/{name}", name.encode())


def listed(*paths):
    return [file.name.removeprefix("d/") for file in list_files(paths).files]


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("data/train-00000-of-00002-9a1f.parquet", "data/test-00000-of-00001-c07e.parquet"),
        ("en/train-00000-of-00001.parquet", "fr/validation-00000-of-00001.parquet"),
        ("data/train_sft-00000-of-00003.parquet", "data/test_sft-00000-of-00001.parquet"),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz"),
        ("wiki.train.raw", "wiki.valid.raw"),
        ("TinyStories-train.txt", "TinyStories-valid.txt"),
        ("train/00.jsonl.zst", "val.jsonl.zst"),
        ("Train/pos/1.txt", "Test/pos/1.txt"),
        ("split=train/part-0.parquet", "split=test/part-0.parquet"),
        ("train.csv", "test_hard.csv"),
        ("train_data.tsv", "dev_data.tsv"),
        ("train.en", "test.en"),
        ("train/a.md", "test/a.md"),
        ("corpus.jsonl", "test.jsonl"),
        ("corpus.txt", "corpus_val.txt"),
        ("a/train.txt", "b/test.txt"),
        ("books/a.txt", "validation/a.txt"),
    ],
)
def test_a_dataset_gives_its_training_split_and_says_so(training, held_out, messages):
    make(training, held_out)
    make(held_out, root="alone")

    assert listed("d") == [training]
    assert f"training split only, and not 1: d/{held_out}." in messages.text
    assert listed("d/**/*.*") == [training]
    assert [file.name for file in list_files(["d"], scored=True).files] == [f"d/{held_out}"]
    with pytest.raises(UserError, match="is named as a held-out split"):
        listed(f"d/{training}", f"d/{held_out}")
    assert listed("alone") == [f"alone/{held_out}"]


@pytest.mark.parametrize(
    "names",
    [
        ("test_pilot.txt", "train_robbery.txt"),
        ("a driving test.txt", "the night train.txt"),
        ("contest.txt", "contrain.txt"),
        ("test.py", "train.py"),
        ("evaluation-metrics.md", "test.md", "testing.md", "training.md"),
        ("test.jsonl", "validation.jsonl"),
        ("checksum.txt", "license_to_kill.txt", "notice.txt", "readme_corpus.jsonl", "state.json"),
    ],
)
def test_documents_are_not_taken_for_splits_or_notes(names):
    make(*names)

    assert listed("d") == list(names)


def test_splits_are_judged_over_all_the_paths_and_below_what_they_share():
    make("a/train/1.txt", "a/test/1.txt", "test/b/1.txt", "test/c/1.txt")

    assert listed("d/a/train", "d/a/test") == ["a/train/1.txt"]
    assert listed("d/test") == ["test/b/1.txt", "test/c/1.txt"]


def test_shards_of_two_savings_are_refused_and_the_advised_glob_chooses():
    make("train-00000-of-00001.parquet", "train-00001-of-00002.parquet")

    with pytest.raises(UserError, match=r"two savings.*'d/train-\*-of-00002\*'"):
        listed("d")
    assert listed("d/train-*-of-00002*") == ["train-00001-of-00002.parquet"]


def test_what_travels_with_a_corpus_is_skipped():
    make("a.txt", "README_zh.md", "readme.zh-CN.md", "LICENSE-MIT", "license-apache-2.0.txt")
    make("SHA256SUMS", "md5sums.txt", "COPYING", "CHANGELOG.md", "dataset-metadata.json")
    make("_metadata", "_common_metadata", "_committed_1", "_started_1", "_delta_log/0.json")
    make("._a.txt", "__MACOSX/a.txt", "Icon\r", "~$a.txt", "wiki_00~", "tokenizer.json")
    make("venv/pyvenv.cfg", "venv/top_level.txt", "node_modules/a.md", "model.gguf")

    assert listed("d") == ["a.txt"]


def test_a_folders_logs_are_skipped_unless_named_or_read_by_a_stored_run(bytewise, cache):
    make("captains_log.txt", "log.txt", "Train-Log.txt", "a.log.txt", "stdout")
    write("d/titled.csv", b"Title\nid,text\n1,a\n")
    stored = open_source(SourceConfig(path="d"), bytewise, cache, rules_of(2).lasting())

    assert read("d") == ["captains_log.txt", "a"]
    assert read("d/log.txt") == ["log.txt"]
    assert len(stored.files()) == 5 and "d/titled.csv" not in stored.files()


@pytest.mark.parametrize(
    "pattern", ["**/*.py", "*/*.py", "*.py", ".*/*.py", "**/[ab].py", "s?c/*/b*"]
)
def test_a_glob_matches_what_pythons_own_does(pattern):
    make("a.py", ".b.py", "src/c.py", "src/deep/b.py", ".venv/lib/a.py", ".git/a.py", "src/.x/b.py")

    expected = glob.glob(pattern, root_dir="d", recursive=True)  # noqa: PTH207
    assert listed(f"d/{pattern}") == sorted(expected)


def test_brackets_that_name_something_are_not_a_pattern():
    make("books [2024]/a.txt", "books 2/b.txt", "[old] c.txt")

    assert listed("d/books [2024]/*.txt") == ["books [2024]/a.txt"]
    assert listed("d/*/../books [2024]/*.txt") == ["books [2024]/a.txt"]
    assert listed("d/[old] *.txt") == ["[old] c.txt"]


def test_a_file_with_several_names_is_read_once(here):
    make("a.dat", "books/b.txt")
    for link, target in [("a.txt", "a.dat"), ("latest", "books"), ("c.txt", "books/b.txt")]:
        (here / "d" / link).symlink_to(target)
    os.link("d/books/b.txt", "d/hard.txt")

    assert read("d") == ["a.dat", "books/b.txt"]
    assert read("d/books", "d/latest", "d/*.txt") == ["books/b.txt", "a.dat"]


def test_links_lead_neither_upwards_nor_round_and_round(here):
    write("outside.txt", b"outside")
    make(*(f"{number:02}/a.txt" for number in range(12)))
    for source, target in permutations(range(12), 2):
        (here / f"d/{source:02}/to{target:02}").symlink_to(f"../{target:02}")
    (here / "d/up").symlink_to("..")
    (here / "d/self").symlink_to("self")

    assert sorted(read("d")) == read("d/**/*.txt") == [f"{n:02}/a.txt" for n in range(12)]


def test_the_hubs_cache_gives_its_main_revision_once(here):
    make("blobs/0a", "blobs/1b", "blobs/2c")
    write("d/refs/main", b"new")
    for name, blob in [("old/train.txt", "0a"), ("new/train.txt", "1b"), ("new/test.txt", "2c")]:
        (here / "d/snapshots" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "d/snapshots" / name).symlink_to(f"../../blobs/{blob}")

    assert read("d") == ["blobs/1b"]
    assert read("d/snapshots/old") == ["blobs/0a"]


def test_a_folder_of_code_with_a_few_notes_is_refused_and_each_way_out_works(messages):
    make("requirements.txt")
    write("d/main.py", b"x" * 100)

    assert read("d") == ["requirements.txt"]
    assert "most of d is skipped: its .py files" in messages.text
    make("b.py")
    with pytest.raises(UserError, match=r"d: is mostly .py files.*such as d/requirements.txt"):
        read("d")
    assert read("d/**/*.py") == ["b.py", "x" * 100]
    assert read("d/*.txt") == ["requirements.txt"]
    assert len(read("d", format="text")) == 3


def test_a_folder_with_nothing_to_read_says_what_it_holds():
    make("a.zip")

    with pytest.raises(UserError, match=r"only .zip files.*unpacked"):
        read("d")


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize(("path", "run"), [(".", "runs/a"), (".", "."), ("*", "a")])
def test_a_working_folder_stays_the_same_corpus_as_jaxpt_fills_it(path, run, version, finished):
    finished = finished.rename(finished.with_name(".finished"))
    write("a.jsonl", jsonl(prose(50, 20)))
    source, cache = SourceConfig(path=path), locate("cache")

    def fingerprints():
        tokenizer = tokenizer_for([source], 400, cache)
        store = open_source(source, tokenizer, cache, rules_of(version))
        return tokenizer.fingerprint, store.fingerprint

    first = fingerprints()
    os.renames(finished, "runs/a")
    for entry in list(locate("runs/a").iterdir()):
        os.renames(entry, f"{run}/{entry.name}")
    make("config.json", "model.safetensors", root="exports/hf")
    make(f"jit_step-{'0' * 64}-cache", root="cache/compiled")

    assert fingerprints() == first


def test_a_wildcard_enters_no_run(finished):
    write("d/a.jsonl", jsonl(["a"]))

    assert (finished / "metrics.jsonl").exists()
    assert read("**/*.jsonl") == ["a"]
