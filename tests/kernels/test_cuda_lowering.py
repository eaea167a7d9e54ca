"""The GPU step as far as it goes without a GPU: traced and lowered for CUDA, not compiled."""

import re

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

from jaxpt import load_config
from jaxpt.devices.chips import CHIPS
from jaxpt.devices.machine import Machine
from jaxpt.fit.layouts import layouts
from jaxpt.fit.search import build_step
from jaxpt.model.network import Network


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("chip", "slots", "override", "target", "mask"),
    [
        ("H100", 8, "mesh.tensor=2", "fmhaSoftmaxBackward", "PADDING_CAUSAL"),
        ("H100", 32, "model.family=bert", "fmhaSoftmaxBackward", "PADDING"),
        ("H100", None, "data.seq_len=8192", "fmhaScaleBiasSoftmaxBackward", "CAUSAL"),
        ("H100", None, "data.mask_documents=false", "fmhaSoftmaxBackward", "CAUSAL"),
        ("NVIDIA A100", None, "compute.remat=full", "fmhaScaleBiasSoftmaxBackward", "CAUSAL"),
    ],
)
def test_the_whole_step_lowers_with_cudnn(monkeypatch, chip, slots, override, target, mask):
    capability = CHIPS[chip].capability
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91300)
    monkeypatch.setattr(fused, "check_compute_capability", lambda c: float(c) <= capability)
    config = load_config("tiny", ["model.kv_heads=2", "model.layers=3", override])
    network, machine = (
        Network(config.whole_model, 2048),
        Machine(CHIPS[chip], 4, 1, jax.devices()[:4]),
    )
    layout = layouts(config, network, machine)[-1 if "remat" in override else 0]

    traced = build_step(config, network, machine, layout).traced(slots)
    text = traced.lower(lowering_platforms=("cuda",)).as_text().replace("\\22", "'")

    assert f"__cudnn${target}" in text
    assert set(re.findall(r"'mask_type': '(\w+)'", text)) == {mask}
    assert set(re.findall(r"'max_seg_per_batch': (\d+)", text)) == {str(slots or 1)}
