"""The public Python API. Each function imports what it needs, so `import jaxpt` is instant."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from jaxpt.errors import HostLost, RunError

if TYPE_CHECKING:
    from jaxpt.config.run import Config
    from jaxpt.infer.model import Model


def load_config(path_or_name: str | os.PathLike[str], overrides: Iterable[str] = ()) -> "Config":
    """A YAML file or a recipe, with `KEY=VALUE` overrides. Raises UserError with every mistake."""
    from jaxpt.config.load import load

    return load(path_or_name, overrides, _sections_of)


def train(config: "Config") -> dict[str, Any]:
    """Check, prepare and train to the last step, or continue the run that `run_dir` holds.

    Returns the last value of each metric, such as `loss` and `eval_bits_per_byte`.
    """
    import jax

    from jaxpt.devices import chips, hosts
    from jaxpt.job.plan import make_job
    from jaxpt.job.start import run_job
    from jaxpt.job.summary import out_of_memory
    from jaxpt.system.library_errors import is_lost_host, is_out_of_memory

    chips.prepare_runtime()
    hosts.join()
    with ExitStack() as stack:
        job, found = make_job(config, stack)
        try:
            return run_job(job)
        except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
            if is_out_of_memory(error):
                raise RunError(out_of_memory(found)) from None
            if jax.process_count() > 1 and is_lost_host(error):
                raise HostLost(f"Lost contact with another host: {error}"[:300]) from None
            raise
        except OSError as error:
            raise RunError(
                f"The run in {config.run_dir} stopped: {error}. Its checkpoints are intact. "
                "Make room or fix the folder, then run the same command."
            ) from None


def load(model: str | os.PathLike[str], *, step: int | None = None) -> "Model":
    """A run folder, a Hugging Face folder or a Hub name, with `.generate()` and `.logits()`."""
    from jaxpt.devices import chips
    from jaxpt.infer.model import Model
    from jaxpt.infer.stored import open_model

    chips.prepare_runtime()
    return Model.of(open_model(str(model), step))


def _sections_of(name: str) -> dict[str, Any]:
    from jaxpt.infer.stored import find_model

    found = find_model(name)
    return {"model": found.config.model_dump(), "tokenizer": {"path": found.tokenizer_path}}
