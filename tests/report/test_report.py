import json
import re
import time
from html.parser import HTMLParser

import numpy as np
import pytest

from jaxpt.config.load import load
from jaxpt.errors import UserError
from jaxpt.report import Curve, brief, chart, condense, read_history, render
from jaxpt.runs.folder import RunDir, locked
from jaxpt.system.files import locate
from tests.commands import invoke


class Page(HTMLParser):
    """A page as a browser reads it: its elements, and its pieces of text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


def make_run(folder, lines=None, overrides=(), starts=(0,)):
    folder.mkdir(parents=True)
    run = RunDir(locate(folder))
    config = load("tiny", ["train.steps=300", *overrides])
    run.write(
        config.model_dump(mode="json"),
        {"starts": [{"step": step, "time": "noon"} for step in starts]},
    )
    if lines is not None:
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run


def history_of(run, name):
    return read_history(run, name, load(run.config_file).model_dump(mode="json"))


def test_condensing_keeps_each_groups_extremes_and_mean():
    points = np.column_stack([np.arange(1, 8), [5, 1, 9, 3, 2, 2, 8]]).astype(float)

    assert condense(points, 3).tolist() == [[1.5, 1, 3, 5], [3.5, 3, 6, 9], [6, 2, 4, 8]]
    assert condense(points, 50).tolist() == [[step, y, y, y] for step, y in points]


def test_one_spike_in_a_long_run_is_on_a_page_that_stays_small(tmp_path):
    lines = [{"step": n, "loss": 2500 if n == 31_234 else 2 + n % 2} for n in range(1, 50_001)]

    html = render([history_of(make_run(tmp_path / "run", lines), "run")])

    assert "1k" in Page(html).after("Training loss", 20)  # The axis reaches up to it.
    assert len(html) < 100_000


def test_resumes_stages_and_skipped_steps_are_listed_and_marked(tmp_path):
    lines = [
        {"step": 10, "loss": 5.0},
        {"step": 13, "loss": None, "skipped": "the loss is not finite"},
        {"step": 30, "loss": 4.0},
    ]
    stages = "[{start_step: 21, weights: {a: 3}}, {start_step: 99, weights: {a: 1}}]"
    run = make_run(
        tmp_path / "run", lines, ["data.sources={a: x}", f"data.stages={stages}"], [0, 8]
    )

    html = render([history_of(run, "run")])

    assert Page(html).after("Resumes, stages and skipped steps: 3", 9) == [
        *("8", "resumed", "noon"),
        *("13", "skipped", "the loss is not finite"),
        *("21", "new stage", "a 3"),
    ]
    assert len(set(re.findall(r"stroke-dasharray: ([\d.,]+)", html))) == 2


def test_a_live_run_shows_its_newest_complete_values(tmp_path):
    lines = [
        {"step": 10, "loss": 5.0, "tokens": 1000, "eval_loss": 5.5, "mfu": None},
        {"step": 20, "loss": 4.25, "tokens": 2000, "tokens_per_second": 31_400, "mfu": 0.412},
    ]
    run = make_run(tmp_path / "run", lines)
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 30, "lo')

    page = Page(render([history_of(run, "live")]))

    assert page.after("live", 7) == [
        "20 of 300",
        "2k",
        "4.25",
        "5.5 at step 10",
        "–",
        "31.4k",
        "41.2%",
    ]


def test_a_live_runs_page_has_its_state_and_time_left_and_is_kept_current_until_it_ends(
    tmp_path, monkeypatch
):
    run, out, pages = make_run(tmp_path / "run"), tmp_path / "page.html", []

    def training():
        with locked(run):
            for step in (100, 200):
                line = {"step": step, "loss": None, "tokens_per_second": 2048, "time": time.time()}
                run.metrics_file.write_text(json.dumps(line) + "\n")
                yield

    def wait(_):
        pages.append(Page(out.read_text()))
        next(going, None)

    next(going := training())
    monkeypatch.setattr(time, "sleep", wait)
    monkeypatch.setattr("jaxpt.report.chart", lambda *_, **__: "<svg></svg>")
    invoke("report", run.path, "--out", out, "--watch")

    first, second, ended = pages
    assert re.fullmatch(
        r"at step 100 of 300, last .* ago.*, 3.3 min left", *first.after("running", 1)
    )
    assert second.after("running", 1)[0].endswith("100 s left") and "stopped" in ended.texts
    refresh = ("meta", {"http-equiv": "refresh", "content": "10"})
    assert [refresh in page.elements for page in pages] == [True, True, False]


def test_the_first_and_last_samples_are_among_those_shown(tmp_path):
    lines = [{"step": n, "samples": [{"prompt": "p", "text": f"t{n}"}]} for n in range(1, 51)]

    page = Page(render([history_of(make_run(tmp_path / "run", lines), "run")]))

    shown = page.after("Samples from “p” (8 of 50)", 16)[1::2]
    assert shown == ["t1", "t8", "t15", "t22", "t29", "t36", "t43", "t50"]


def test_users_text_stays_text_and_the_page_loads_nothing(tmp_path):
    text = '</pre><script>x()</script><img src="a"> $\\frac$ {{ 1 }}'
    line = {
        "step": 1,
        "skipped": text,
        "eval_sources": {text: {"loss": 3.0}, "plain": {"loss": 2.0}},
        "samples": [{"prompt": text, "text": text + "\x1b"}],
    }
    runs = [make_run(tmp_path / "a", [line], [f"tokenizer.path={text}"]), make_run(tmp_path / "b")]

    page = Page(render([history_of(run, text) for run in runs]))

    assert not {"script", "img", "link"} & {tag for tag, _ in page.elements}
    links = [value for _, keys in page.elements for key, value in keys.items() if "href" in key]
    assert all(link.startswith("#") for link in links)
    assert page.after("Held-out loss by source", 1) == [text]
    assert page.after(f"Samples from “{text}”", 2) == ["1", text + "\\x1b"]


def test_a_users_own_lines_are_passed_over_and_one_that_looks_like_ours_is_named(tmp_path):
    lines = [{"step": 5, "loss": 3.0}, [1], {"loss": 2}, {"step": 9, "note": "mine"}]
    assert history_of(make_run(tmp_path / "a", lines), "a").latest == {"step": 5, "loss": 3.0}

    run = make_run(tmp_path / "b", [*lines, {"step": 6, "loss": "low"}])
    with pytest.raises(UserError, match=r"metrics\.jsonl: the line of step 6"):
        history_of(run, "b")


def test_a_masked_models_figures_are_marked(tmp_path):
    runs = [make_run(tmp_path / f, overrides=[f"model.family={f}"]) for f in ("bert", "llama")]
    texts = Page(render([history_of(run, run.path.name) for run in runs])).texts
    assert [text.split()[0] for text in texts if "not comparable" in text] == ["bert"]


def test_the_command_replaces_a_report_and_no_other_page(tmp_path):
    run, out = make_run(tmp_path / "run"), tmp_path / "index.html"
    for _ in range(2):
        invoke("report", run.path, "--out", out)
    out.write_text("mine")
    with pytest.raises(UserError, match="exists, and is not a report"):
        invoke("report", run.path, "--out", out)
    assert out.read_text() == "mine"


@pytest.mark.parametrize(
    ("number", "text"), [(0, "0"), (3e-4, "0.0003"), (12_500, "12.5k"), (629_145_600_000, "629.1B")]
)
def test_numbers_are_brief(number, text):
    assert brief(number) == text


def test_a_run_without_metrics_says_so(tmp_path):
    page = Page(render([history_of(make_run(tmp_path / "run"), "run")]))

    assert "No metrics have been logged yet." in page.texts


def test_the_command_overlays_runs_and_shows_only_where_their_configs_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rate in (("a", 0.001), ("b", 0.002)):
        overrides = [f"run_dir={name}/run", f"optimizer.lr={rate}"]
        make_run(tmp_path / name / "run", [{"step": 1, "lr": rate}], overrides)

    invoke("report", "a/run", "b/run", "--out", "pages/runs.html")

    html = (tmp_path / "pages/runs.html").read_text()
    rows = Page(html).after("Config differences", 7)
    assert rows == ["Key", "a/run", "b/run", "optimizer.lr", "0.001", "0.002", "a/run"]
    assert html.count("<svg") == 1
    for colour in set(re.findall(r"--colour: (#\w+)", html)):
        assert f"stroke: {colour}" in html


def test_the_command_refuses_a_folder_that_is_no_run_and_a_file_that_is_no_page(tmp_path):
    make_run(tmp_path / "run")
    (tmp_path / "no").mkdir()

    with pytest.raises(UserError, match="not a run folder"):
        invoke("report", tmp_path / "no", "--out", tmp_path / "a.html")
    with pytest.raises(UserError, match=r"ends in \.html"):
        invoke("report", tmp_path / "run", "--out", tmp_path / "run/run.json")
    assert json.loads((tmp_path / "run/run.json").read_text())["starts"]


def test_a_glob_may_take_in_what_lies_beside_the_runs_and_a_folder_stands_for_its_runs(tmp_path):
    sweep, out = make_run(tmp_path / "sweep").path, tmp_path / "page.html"
    (sweep / "checkpoints").mkdir()
    for seed in (1, 2):
        make_run(sweep / f"seed={seed}", overrides=[f"seed={seed}"])
    invoke("report", *sorted(sweep.iterdir()), "--out", out)
    assert Page(out.read_text()).after("Key", 5) == ["seed=1", "seed=2", "seed", "1", "2"]

    (sweep / "run.json").unlink()
    names = [line.split(":")[0] for line in invoke("status", sweep).splitlines()]
    assert names == [f"{sweep}/seed=1", f"{sweep}/seed=2"]
    with pytest.raises(UserError, match="seed=3: no such folder"):
        invoke("status", sweep / "seed=1", sweep / "seed=3")


@pytest.mark.parametrize(("key", "values"), [("model.width", (64, 256)), ("model.heads", (1, 2))])
def test_keys_that_follow_from_others_are_no_differences(tmp_path, key, values):
    runs = [make_run(tmp_path / str(each), overrides=[f"{key}={each}"]) for each in values]
    page = Page(render([history_of(run, "run") for run in runs]))
    assert page.after("Key", 6) == ["run", "run", key, *map(str, values), "run"]


def test_no_two_ticks_of_a_narrow_axis_have_one_label():
    points = np.array([[1, 5.70001], [2, 5.70009]])
    labels = re.findall(r">(5\.7\d*)</text>", chart([Curve("red", points, [])], 2, may_be_log=True))
    assert len(set(labels)) == len(labels) > 2


def test_a_run_counts_once_and_runs_with_one_config_are_not_taken_for_seeds(tmp_path):
    for name in ("first", "second"):
        make_run(tmp_path / "runs" / name)
    (tmp_path / "runs/zlatest").symlink_to(tmp_path / "runs/second")
    invoke("report", tmp_path / "runs", tmp_path / "runs/first", "--out", tmp_path / "page.html")

    table = Page((tmp_path / "page.html").read_text()).after("Ranking", 7)[1:]
    assert table == ["Run", "Runs", "first", "1 stopped", "second", "1 stopped"]
