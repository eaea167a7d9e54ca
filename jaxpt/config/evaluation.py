"""What is measured during a run."""

from typing import Annotated

from jaxpt.config.section import Count, MayChange, Section, Share


class EvalConfig(Section):
    """Validation (held-out) loss and samples, during the run and at its end."""

    every: Annotated[Count, MayChange.ON_RESUME] = 1000
    """Steps between evaluations."""
    at_start: Annotated[bool, MayChange.ON_RESUME] = False
    """Also evaluate before step 1, as step 0: the baseline of a run that continues a model."""
    holdout: Share = 0.01
    """The share at the end of each source that is never trained on. 0 turns the loss off."""
    max_tokens: Annotated[Count, MayChange.ON_RESUME] = 1_000_000
    """About the most held-out tokens scored per source, in evenly spaced sequences."""
    prompts: Annotated[tuple[str, ...], MayChange.ON_RESUME] = ()
    """Texts to continue, or with masks to fill, at each evaluation."""
    sample_tokens: Annotated[Count, MayChange.ON_RESUME] = 64
    """Length of each sample."""
