"""The run as a person sees it: a progress bar on a terminal, and plain lines in a log."""

import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, TextColumn

from jaxpt.runs.metrics import Line
from jaxpt.system.console import duration, log, progress_bar


@contextmanager
def display(first: int, last: int, tokens_per_step: int) -> Iterator[Callable[[Line], None]]:
    with progress_bar(BarColumn(bar_width=12), TextColumn("{task.description}")) as bar:
        task = bar.add_task(f"step {first}/{last}", total=last, completed=first)

        def show(line: Line) -> None:
            step = line["step"]
            if "loss" in line:
                status = _status(line, last, tokens_per_step)
                bar.update(task, completed=step, description=status)
                if bar.disable:
                    log.info("%s", status)
            if "eval_loss" in line:
                log.info(
                    "step %d  held-out %s",
                    step,
                    _score(line["eval_loss"], line["eval_bits_per_byte"]),
                )
            for name, own in line.get("eval_sources", {}).items():
                if len(line["eval_sources"]) > 1:
                    log.info("  %s: %s", name, _score(own["loss"], own["bits_per_byte"]))
            for sample in line.get("samples", []):
                text = textwrap.indent(sample["text"], "  | ", lambda _: True)
                log.info("step %d  sample:\n%s", step, text)

        yield show


def _status(line: Line, last: int, tokens_per_step: int) -> str:
    rate = line["tokens_per_second"]
    parts = [
        f"step {line['step']}/{last}",
        f"loss {line['loss']:.4f}",
        f"{rate:,.0f} tokens/s",
        *([f"MFU {line['mfu']:.1%}"] if line["mfu"] else []),
        f"{duration((last - line['step']) * tokens_per_step / rate)} left",
    ]
    return "  ".join(parts)


def _score(loss: float, bits_per_byte: float) -> str:
    return f"loss {loss:.4f}, {bits_per_byte:.3f} bits per byte"
