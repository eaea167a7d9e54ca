"""The commands that check, time, start and look into runs."""

import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from jaxpt import api
from jaxpt.cli.options import AsJson, ConfigName, Mfu, Overrides, Target, print_json
from jaxpt.errors import RunError, UserError
from jaxpt.system.console import log, printable, say

if TYPE_CHECKING:
    from jaxpt.config.run import Config

app = typer.Typer()

_STATUS_SECONDS = 2
_BUDGETS = "10,20,40"

Statuses = list[dict[str, Any]]
Runs = Annotated[
    list[str], typer.Argument(metavar="RUN...", help="Runs, live or not, or folders of runs.")
]


@app.command()
def check(
    name: ConfigName,
    overrides: Overrides = None,
    target: Target = None,
    estimate: Annotated[
        bool, Option("--estimate", help="Estimate a TPU target's memory; do not compile.")
    ] = False,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Each of the --target's devices has this much: 12GiB."),
    ] = None,
    no_data: Annotated[bool, Option("--no-data", help="Do not open the sources.")] = False,
    mfu: Mfu = None,
    as_json: AsJson = False,
    show_secrets: Annotated[
        bool, Option("--show-secrets", help="With --json, keep URLs' passwords and queries.")
    ] = False,
) -> None:
    """Say whether a run would work, and what it would take. The devices may be elsewhere."""
    config = api.load_config(name, overrides or ())
    if (estimate or memory) and not target:
        flag = "--estimate" if estimate else "--memory"
        raise UserError(f"{flag} applies to a --target. Give one, or leave it out.")
    if show_secrets and not as_json:
        raise UserError("--show-secrets applies to --json. Add that, or leave it out.")
    from jaxpt.config.layers import recipes
    from jaxpt.corpus.listing import MissingSource
    from jaxpt.devices.machine import Machine
    from jaxpt.job.plan import plan
    from jaxpt.job.summary import at_mfu, describe

    if target:
        machine = Machine.named(target, compile=not estimate, memory=memory)
    else:
        machine = Machine.at_hand()
    planned = plan(config, machine, here=not target, with_data=not no_data, strict=False)
    found = at_mfu(planned.summary, mfu) if mfu else planned.summary
    print_json(found, redact=not show_secrets) if as_json else print(printable(describe(found)))
    # A recipe's sources stand in for the user's, and a target's data may be over there.
    is_recipe = name in recipes() and config.data.sources == api.load_config(name).data.sources
    for problem in planned.problems:
        if not (isinstance(problem, MissingSource) and (target or is_recipe)):
            raise problem
        log.warning("sized without its data: %s", problem)


@app.command()
def bench(
    name: ConfigName,
    overrides: Overrides = None,
    tune: Annotated[
        bool, Option("--tune", help="Time other layouts too, and print the best as overrides.")
    ] = False,
    seconds: Annotated[int, Option(min=0, help="How long to time a layout for.")] = 10,
    document_length: Annotated[int, Option(min=1, max=10**9, help="The mean, in tokens.")] = 900,
    vocab_size: Annotated[
        int | None, Option(min=8, max=2**24, help="In place of the tokenizer's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time the training loop on this machine. It also tests the kernels, and needs no data."""
    config = api.load_config(name, overrides or ())
    from jaxpt.devices import hosts
    from jaxpt.devices.machine import Machine
    from jaxpt.job.bench import describe_bench, open_bench

    hosts.join()
    with open_bench(config, Machine.at_hand(), vocab_size, document_length, seconds) as benchmark:
        found = benchmark.measure(tune=tune)
    if hosts.is_first():
        print_json(found) if as_json else print(printable(describe_bench(found)))


@app.command()
def train(name: ConfigName, overrides: Overrides = None) -> None:
    """Make the tokenizer and tokens, and train. Run it again to continue."""
    config = api.load_config(name, overrides or ())
    from jaxpt.devices import hosts

    with hosts.exiting_on_failure():
        last = api.train(config)
    if hosts.is_first():
        say("\n".join(_closing_words(last, config)))


def _closing_words(last: dict[str, Any], config: "Config") -> Iterator[str]:
    from jaxpt.evaluate.scoring import MASKED_CAVEAT
    from jaxpt.runs.folder import RunDir
    from jaxpt.runs.status import how_to_go_on

    run_dir, causal = last.get("run_dir", config.run_dir), config.model.causal
    score = ""
    if bits := last.get("eval_bits_per_byte"):
        score = f", at {bits:.3f} held-out bits per byte{'' if causal else MASKED_CAVEAT}"
    yield f"Finished {last['step']:,} steps in {run_dir}{score}."
    if "stopped_early" in last:
        yield f"It stopped early, as the held-out loss had ceased to fall. {how_to_go_on(run_dir)}"
    options = "" if causal else ' --prompt "A [MASK] day."'
    if best := last.get("best_step"):
        yield f"The best step is {best}, with a held-out loss of {last['best_loss']:.4f}."
        options += "" if best == last["step"] else " --step best"
    if config.model.plugins:  # Opening a model runs no code unless it is asked to.
        options += "".join(f" --plugin {shlex.quote(name)}" for name in config.plugins)
    command = "chat" if RunDir.open(run_dir).load_tokenizer().chat_day else "sample"
    yield f"Next: {_program()} {command} {shlex.quote(run_dir)}{options}"


def _program() -> str:
    """This command as the user can type it, even from an environment that is not activated."""
    if shutil.which("jaxpt"):
        return "jaxpt"
    return shlex.quote(str(Path(sys.executable).with_name("jaxpt")).removeprefix(f"{Path.cwd()}/"))


@app.command()
def sweep(
    name: ConfigName,
    overrides: Overrides = None,
    over: Annotated[
        list[str] | None, Option(metavar="KEY=A,B,...", help="A key and its values. Repeat it.")
    ] = None,
    sizes: Annotated[
        str | None,
        Option(metavar="1M,3M,...", help="A ladder: the model at about so many parameters."),
    ] = None,
    tokens_per_parameter: Annotated[
        str | None,
        Option(metavar="A,B,...", help=f"The budgets of each of --sizes. Default: {_BUDGETS}."),
    ] = None,
    mixtures: Annotated[
        int | None, Option(min=2, metavar="N", help="So many mixtures of the sources.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train every combination, each in a folder within run_dir. Run it again to continue."""
    from jaxpt.job.sweep import Sweep
    from jaxpt.runs.status import Entry, as_text, ranking

    if not (over or sizes or mixtures):
        raise UserError("Say what to vary: --over KEY=A,B, --sizes 1M,3M,10M or --mixtures 12.")
    if tokens_per_parameter is not None and sizes is None:
        raise UserError("--tokens-per-parameter applies to --sizes. Give those, or leave it out.")
    asked = Sweep(
        overrides or (),
        over or (),
        () if sizes is None else _numbers("--sizes", sizes, "1M,3M,10M"),
        _numbers("--tokens-per-parameter", tokens_per_parameter or _BUDGETS, _BUDGETS),
        mixtures or 0,
    )
    configs = asked.configs(lambda keys: api.load_config(name, keys))
    from jaxpt.devices import hosts
    from jaxpt.job.train import run_sweep

    with hosts.exiting_on_failure():
        if not (runs := run_sweep(configs)):
            return  # The first host reports.
    entries = [Entry(dict(each.split("=", 1) for each in run["overrides"]), run) for run in runs]
    print_json({"runs": runs}) if as_json else print(printable(as_text(ranking(entries))))
    if not any(run["state"] == "finished" for run in runs):
        raise RunError("Every run of the sweep has diverged. Try lower learning rates.")
    if sizes or mixtures:
        folder = runs[0]["run_dir"].rpartition("/")[0] or "."
        log.info("Next: %s fit %s", _program(), shlex.quote(folder))


def _numbers(flag: str, text: str, example: str) -> list[float]:
    units = {"k": "e3", "m": "e6", "b": "e9", "t": "e12"}
    with suppress(ValueError):
        numbers = [float(each.translate(str.maketrans(units))) for each in text.lower().split(",")]
        if all(0 < number < 1e40 for number in numbers):
            return numbers
    raise UserError(f"{flag} {text}: give numbers above 0, as in {example}.")


def _number(flag: str, text: str | None, example: str) -> float | None:
    if text is None:
        return None
    number, *others = _numbers(flag, text, example)
    if others or number < 1:
        raise UserError(f"{flag} {text}: give one number, of 1 or more, as in {example}.")
    return number


@app.command()
def fit(
    runs: Runs,
    at: Annotated[
        str | None,
        Option(
            metavar="FLOPS", help="The compute to predict for. Default: 10 × the largest run's."
        ),
    ] = None,
    parameters: Annotated[
        str | None, Option(metavar="N", help="Predict for this size. Default: the best one.")
    ] = None,
    sets: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME", help="Fit the loss on this validation set. Repeat it."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a law to finished runs. It predicts a larger run, or proposes a mixture."""
    from jaxpt.runs.status import as_text, find_runs
    from jaxpt.sizing import fitting

    flops, size = _number("--at", at, "1e20"), _number("--parameters", parameters, "125M")
    found = fitting.fit(find_runs(runs), flops, size, sets or ())
    if as_json:
        print_json(found.figures)
    else:
        print(printable(f"{found.heading}:\n{as_text(found.table)}"))


@app.command()
def status(
    runs: Runs,
    watch: Annotated[
        bool, Option("--watch", help="Keep it up to date, until no run is live.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the state and progress of runs. For one that has stalled or ended, it says how."""
    from rich.live import Live
    from rich.text import Text

    from jaxpt.runs.status import caution, describe, find_runs, status_of

    def look() -> Statuses:
        return list(map(status_of, find_runs(runs)))

    def in_words(found: Statuses) -> str:
        return printable("\n".join(filter(None, [*map(describe, found), caution(found)])))

    looks = _while_live(look, _STATUS_SECONDS) if watch else [look()]
    if watch and sys.stdout.isatty() and not as_json:
        with Live(auto_refresh=False) as screen:
            for found in looks:
                screen.update(Text(in_words(found)), refresh=True)
        return
    shown = None
    for found in looks:
        news = [(each["state"], each["step"]) for each in found]
        if news != shown:
            shown = news
            print_json({"runs": found}) if as_json else print(in_words(found))
            sys.stdout.flush()


def _while_live(look: Callable[[], Statuses], seconds: float) -> Iterator[Statuses]:
    """A look every so many seconds, or less often if looking is slow, up to the runs' end.

    It takes two looks in a row to tell that, since a sweep holds no folder between its runs.
    """
    from jaxpt.runs.status import LIVE

    is_live = False
    while True:
        started = time.monotonic()
        yield (found := look())
        was_live, is_live = is_live, any(each["state"] in LIVE for each in found)
        if not (is_live or was_live):
            return
        time.sleep(max(seconds, 10 * (time.monotonic() - started)) if is_live else 1)


@app.command()
def show(
    name: ConfigName,
    step: Annotated[int, Option(min=1, help="The step, counting from 1.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Print the text of a step. Each document has its file and line."""
    config = api.load_config(name, overrides or ())
    from jaxpt.job.summary import describe_sequences, sequences_of_step

    sequences = sequences_of_step(config, step)
    if as_json:
        print_json({"step": step, "rows": sequences}, redact=False)  # Its own URLs are just text.
    else:
        print(printable(describe_sequences(sequences)))


@app.command()
def report(
    runs: Runs,
    out: Annotated[str, Option(metavar="FILE.html", help="The page to write.")],
    axis: Annotated[
        Literal["step", "tokens", "flops", "time"],
        Option(case_sensitive=False, help="What the curves are plotted against."),
    ] = "step",
    watch: Annotated[
        bool, Option("--watch", help="Keep the page up to date, until no run is live.")
    ] = False,
) -> None:
    """Compare runs on one HTML page. It has their curves, samples and config differences."""
    from jaxpt.report import REFRESH_SECONDS, read_histories, render
    from jaxpt.runs.status import LIVE, find_runs, is_starting, status_of
    from jaxpt.sizing.fitting import for_report
    from jaxpt.system.files import locate, write_whole

    path = locate(out)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"--out {out}: give the name of a file that ends in .html.")
    if path.exists() and (found := path.read_bytes()) and b"<h1>jaxpt report</h1>" not in found:
        raise UserError(f"--out {out}: exists, and is not a report. Give a new file name.")

    def write() -> Statuses:
        found = find_runs(runs)
        starting = {run: status_of(run) for run in found if is_starting(run)}
        started = [run for run in found if run not in starting]
        histories = read_histories(started)
        page = render(histories, axis, starting=len(starting), laws=for_report(started))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, page.encode())
        return [*starting.values(), *(history.status for history in histories)]

    looks = _while_live(write, REFRESH_SECONDS) if watch else iter([write()])
    if not any(each["state"] in LIVE for each in next(looks)):
        log.info("Wrote %s.", out)
    elif watch:
        log.info("Wrote %s, and will keep it up to date until no run is live.", out)
    else:
        log.info("Wrote %s. A run is live: add --watch to keep the page up to date.", out)
    for _ in looks:
        pass
