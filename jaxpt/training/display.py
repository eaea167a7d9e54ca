"""The run as a person sees it: a progress bar on a terminal, and plain lines in a log."""

import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, TextColumn

from jaxpt.evaluate.scoring import in_bits_per_byte
from jaxpt.evaluate.tasks import in_words
from jaxpt.runs.metrics import Line
from jaxpt.system.console import duration, log, optional, progress_bar


@contextmanager
def display(
    first: int, last: int, tokens: int, *, causal: bool
) -> Iterator[Callable[[Line], None]]:
    def score(loss: float, bits_per_byte: float) -> str:
        return f"loss {loss:.4f}, {in_bits_per_byte(bits_per_byte, causal=causal)}"

    with progress_bar(BarColumn(bar_width=12), TextColumn("{task.description}")) as bar:
        task = bar.add_task(f"step {first}/{last}", total=last, completed=first)

        @optional("Showing a step")
        def show(line: Line) -> None:
            step = line["step"]
            if line.get("loss") is not None:
                status = _status(line, last, tokens)
                bar.update(task, completed=step, description=status)
                if bar.disable:
                    log.info("%s", status)
            if "eval_loss" in line:
                log.info(
                    "step %d  held-out %s",
                    step,
                    score(line["eval_loss"], line["eval_bits_per_byte"]),
                )
            for name, own in line.get("eval_sources", {}).items():
                if len(line["eval_sources"]) > 1:
                    log.info("  %s: %s", name, score(own["loss"], own["bits_per_byte"]))
            for name, own in line.get("eval_sets", {}).items():
                log.info("step %d  %s: %s", step, name, score(own["loss"], own["bits_per_byte"]))
            for name, own in line.get("eval_tasks", {}).items():
                log.info("step %d  %s: %s", step, name, in_words(own))
            for sample in line.get("samples", []):
                text = textwrap.indent(sample["text"], "  | ", lambda _: True)
                log.info("step %d  sample:\n%s", step, text)

        yield show


def _status(line: Line, last: int, tokens: int) -> str:
    rate = line["tokens_per_second"]
    parts = [
        f"step {line['step']}/{last}",
        f"loss {line['loss']:.4f}",
        f"{rate:,.0f} tokens/s",
        *([f"MFU {line['mfu']:.1%}"] if line["mfu"] else []),
        f"{duration((tokens - line['tokens']) / rate)} left",
    ]
    return "  ".join(parts)
