import gzip
import json
import random
from unittest import mock

import pytest

import jaxpt
from jaxpt import UserError, load_config
from jaxpt.config.data import SourceConfig
from jaxpt.devices.machine import Machine
from jaxpt.job import bench
from jaxpt.sizing import planner
from jaxpt.sizing.design import WIDTHS, Text, shape_of
from tests import commands, toy


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prose(documents, letters="abcdefghijklmnop", seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(2, 8))) for _ in range(3000)]
    return [" ".join(rng.choices(words, k=150)) for _ in range(documents)]


@pytest.fixture
def corpus(tmp_path):
    return toy.write_corpus(tmp_path / "my corpus.jsonl", prose(400))


def plan(*arguments):
    with toy.on_devices(1):
        return json.loads(commands.invoke("plan", *arguments, "--json"))


def declared(size, *arguments, target="h100-8"):
    out = f"--out={abs(hash((size, arguments, target)))}.yaml"
    return plan("gs://bucket/web", "--corpus-tokens", size, "--target", target, *arguments, out)


def reason(found, key):
    return next(each for each in found["reasons"] if each["key"] == key)


@pytest.mark.parametrize(("target", "hours"), [("h100-8", 24), ("v6e-64", 100)])
def test_a_plan_for_a_cluster_passes_check_and_takes_its_hours(target, hours):
    found = declared("2T", "--hours", hours, "--mfu", 0.5, target=target)
    arguments = (found["out"], "--target", target, "--estimate", "--mfu", 0.5, "--json")
    checked = json.loads(commands.invoke("check", *arguments))

    assert checked["fits"] and checked["seconds"] == pytest.approx(hours * 3600, rel=0.01)
    assert checked["parameters"] == found["parameters"]
    assert 6 < checked["total_tokens"] / checked["parameters"] < 16
    assert reason(found, "advice")["text"] == "More hours would help more than more text."
    assert reason(found, "time")["extrapolated"] and reason(found, "optimizer")["extrapolated"]


def test_scarce_text_gets_more_epochs_and_the_advice_to_find_more():
    ample, scarce = declared("2T", "--hours", 24), declared("2B", "--hours", 24)

    assert ample["epochs"] < 1 and 4 < scarce["epochs"] <= 16
    assert reason(scarce, "advice")["text"] == "More text would help more than more hours."


def test_a_run_ends_early_rather_than_learn_its_text_by_heart():
    found = declared("10M", "--hours", 24)
    assert found["seconds"] < 3600 and found["epochs"] <= 16
    assert "runs out before the time" in reason(found, "advice")["text"]


def test_a_budget_in_tokens_is_met_within_a_step():
    found = declared("1T", "--tokens", "10B")
    assert 0 <= found["total_tokens"] - 10e9 < found["total_tokens"] / found["steps"]
    assert 6 < 10e9 / found["parameters"] < 16


def test_a_budget_in_tokens_that_is_just_enough_gets_its_advice():
    machine, speed = Machine.named("h100-1", compile=False), planner.Speed(3e10, overhead=20)
    budget = planner.Budget(None, 25_600, 1e7, speed, machine, {1024: 1}, WIDTHS)
    text = Text({"web": SourceConfig(path="web", tokens=10**7)}, None)

    assert budget.best().steps == 100
    assert planner.reasons(budget.best(), budget, text)[-1].text.startswith("More hours")


def test_a_model_that_would_not_fit_is_passed_over():
    found = declared("100T", "--hours", 50_000, target="l4-1")
    assert json.loads(commands.invoke("check", found["out"], "--target=l4-1", "--json"))["fits"]


@pytest.mark.end_to_end
@pytest.mark.release
def test_a_plan_follows_the_measured_speed_and_trains_and_exports(corpus, tmp_path):
    def at(seconds_a_token, out):
        def run(loop, count):
            return (
                count * seconds_a_token * loop._config.train.batch_size * loop._config.data.seq_len
            )

        with mock.patch.object(bench.Loop, "run", run):
            return plan(corpus, "--hours", 0.1, "--out", out)

    slow, fast = at(1e-3, "slow.yaml"), at(5e-4, "fast.yaml")
    assert slow["tokens_per_second"] == pytest.approx(1000)
    assert 0.8 * 360_000 < slow["total_tokens"] < 360_000
    assert 0.8 * 720_000 < fast["total_tokens"] < 720_000
    assert "Extrapolated: fitted on 2B" in " ".join(
        (tmp_path / "slow.yaml").read_text().split("\n# ")
    )

    toy.train("slow.yaml", "train.steps=2", "eval.max_tokens=64")
    tokens = json.loads((tmp_path / "runs/slow/run.json").read_text())["sources"]["my_corpus"]
    assert tokens["tokens"] == pytest.approx(slow["corpus_tokens"], rel=0.02)
    for format in ("hf", "gguf"):
        commands.invoke("export", "runs/slow", "--format", format, "--out", f"model.{format}")


def test_sources_are_weighted_by_their_text_and_not_by_their_files(corpus, tmp_path):
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes() * 3))
    plan(corpus, "b.jsonl.gz", "--target=h100-1", "--hours=1")
    weights = [each.weight for each in load_config("run.yaml").data.sources.values()]
    assert weights == pytest.approx([0.25, 0.75], abs=0.01)


def test_a_path_too_small_to_be_a_source_is_refused(corpus, tmp_path):
    (tmp_path / "notes.txt").write_text("To do: find the sonnets.")
    with pytest.raises(UserError, match=r"notes\.txt: has about \d+ tokens, too few"):
        plan(corpus, "notes.txt", "--target=h100-1", "--hours=1")
    assert not (tmp_path / "run.yaml").exists()


def test_prepared_tokens_bring_their_tokenizer_and_their_count(corpus):
    commands.invoke("tokenizer", corpus, "--vocab-size=300", "--out=tokenizer")
    counts = jaxpt.prepare(prose(400), tokenizer="tokenizer", out="tokens")
    found = plan("tokens", "--target=h100-1", "--hours=1")
    assert found["corpus_tokens"] == counts["tokens"]
    assert load_config("run.yaml").tokenizer.path == "tokens"


@pytest.mark.parametrize("first", ["a", "а", "一"])
def test_the_vocabulary_stops_growing_where_the_text_gets_no_shorter(first, tmp_path):
    def planned(words):
        rng, letters = random.Random(0), [chr(ord(first) + n) for n in range(20)]
        lexicon = ["".join(rng.choices(letters, k=5)) for _ in range(words)]
        texts = [" ".join(rng.choices(lexicon, k=300)) for _ in range(500)]
        path = toy.write_corpus(tmp_path / f"{words}.jsonl", texts)
        lengths = Text({"text": SourceConfig(path=str(path))}, None).lengths()
        return shape_of(64, lengths, on_cpu=False).vocab_size

    assert planned(words=100) == 1024  # Each word has a token by then.
    assert planned(words=1500) == 4096


def test_a_cpu_gets_fewer_tokens_a_parameter_than_its_flops_alone_would_give():
    def ratio(on_cpu):
        speed = planner.Speed(5e10, on_cpu=on_cpu)
        design = planner.Budget(180, None, 1e9, speed, machine, {8192: 1}, WIDTHS).best()
        return design.tokens / design.shape.parameters

    machine = Machine.named("h100-1", compile=False)
    assert ratio(on_cpu=True) < 0.6 * ratio(on_cpu=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "x --hours=1 --corpus-tokens=5k --target=h100-1",
            "Too little text: there are about 4.75k",
        ),
        ("x --hours=1e-4 --corpus-tokens=1B", r"Too little time.* Raise --hours to 0.01 or more"),
        ("x --tokens=100 --corpus-tokens=1B", "Too few tokens"),
        ("x", "Give either --hours"),
        ("x --hours=1 --tokens=1B", "use --corpus-tokens"),
        ("x --hours=nan", "--hours nan: give a number above 0"),
        ("x --tokens=many", "--tokens many: give a number of tokens"),
        ("x y --hours=1 --corpus-tokens=1B", "once for each of the 2 PATHs"),
        ("x x --hours=1", "different ones"),
        ("x --hours=1 --mfu=45", "--mfu 45: give a share"),
        ("x --hours=1 --mfu=0.4", "peak speed of a cpu is not known"),
        ("x --hours=1", "x: no such file"),
        ("x --hours=1 --out=.", ". exists already"),
    ],
)
def test_what_cannot_be_planned_is_refused_and_nothing_is_written(arguments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        plan(*arguments.split())
    assert not list(tmp_path.iterdir())


def test_a_plan_says_when_cleaning_would_remove_much(tmp_path):
    texts = prose(400)
    toy.write_corpus(tmp_path / "my clean.jsonl", texts)
    toy.write_corpus(tmp_path / "my dirty.jsonl", texts + texts[:100])

    found = plan("my clean.jsonl", "my dirty.jsonl", "--tokens=1M", "--target=v5e-1", "--max-bad=2")

    [advice] = [each["text"] for each in found["reasons"] if each["key"] == "cleaning"]
    assert advice.startswith("Cleaning would remove 20.0% of my dirty.jsonl (duplicate 20.0%).")
    assert "`jaxpt clean 'my dirty.jsonl' --max-bad 2`" in advice
    assert "Cleaning would remove" in (tmp_path / "run.yaml").read_text()


def test_conversations_are_not_planned_for_as_text(corpus, tmp_path):
    turns = [{"role": "user", "content": "Quis?"}, {"role": "assistant", "content": "Nemo."}]
    (tmp_path / "talk.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 50)
    with pytest.raises(UserError, match=r"talk\.jsonl: holds conversations"):
        plan(corpus, "talk.jsonl", "--target=h100-1", "--hours=1")


def test_a_card_without_a_count_is_one_card():
    assert Machine.named("T4") == Machine.named("t4-1")
    with pytest.raises(UserError, match="write CHIP-N"):
        Machine.named("v6e")
