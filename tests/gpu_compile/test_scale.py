"""What XLA:GPU makes of experts, spread rows and fp8."""

import pytest

from jaxpt.fit.memory import estimate
from jaxpt.job.bench import keys_of
from tests.gpu_compile import offline
from tests.gpu_compile.test_step import ADAMW, FOR_A_CLUSTER, assert_the_estimate_is_near, attention

pytestmark = pytest.mark.gpu_compile

TOKENS, WIDTH, EXPERT_WIDTH, VOCABULARY = 4096, 512, 384, 1792
SMALL = ("tiny", *ADAMW, f"model.width={WIDTH}", "model.heads=8", "model.layers=1")
SMALL += (f"tokenizer.vocab_size={VOCABULARY}",)
EXPERTS = (
    f"model.experts={{count: 64, active: 8, mlp_width: {EXPERT_WIDTH}}}",
    f"data.seq_len={TOKENS}",
)
IDEAL_FLOPS = 6 * TOKENS * 8 * 3 * WIDTH * EXPERT_WIDTH


def experts_flops(step):
    """Of the batched products and the router's. Later rounds, for uneven loads, are left out."""
    return sum(
        each.flops
        for each in step.program.of_kind("product")
        if not each.is_optional and (len(each.outputs[0].shape) == 3 or is_routers(each))
    )


def is_routers(product):
    return {array.dtype for array in product.inputs[:2]} == {"f32"}


def assert_the_blocks_products_are_cublaslts_in_fp8(step):
    rows = VOCABULARY // step.layout.mesh.tensor
    products = [
        each
        for each in step.program.of_kind("product")
        if not is_routers(each) and not any(rows in array.shape for array in each.inputs)
    ]
    types = {frozenset(array.dtype for array in each.inputs[:2]) for each in products}

    assert all("__cublas$lt$matmul$f8" in each.instruction.attributes for each in products)
    assert types == {frozenset({"f8e4m3fn"}), frozenset({"f8e4m3fn", "f8e5m2"})}


def test_on_one_gpu_the_experts_flops_are_near_the_ideal_whatever_their_loads():
    step = offline.compile_step("h100-1", *SMALL, *EXPERTS, "train.batch_size=1")

    print(f"{experts_flops(step) / IDEAL_FLOPS:.3f} of the ideal")
    assert 1 <= experts_flops(step) / IDEAL_FLOPS <= 1.3
    assert not any(each.is_optional for each in step.program.launches)


def test_on_eight_gpus_tokens_travel_to_experts_that_stay_and_multiply_in_fp8():
    keys = ("train.batch_size=8", "compute.matmul=fp8")
    step = offline.compile_step("h100-8", *SMALL, *EXPERTS, *keys)
    trades = [x for x in step.program.of_kind("all-to-all") if WIDTH in x.inputs[0].shape]
    others = step.program.of_kind("all-gather", "all-reduce", "reduce-scatter")

    print(f"{experts_flops(step) / IDEAL_FLOPS:.3f} of the ideal")
    assert step.layout.mesh.expert == 8
    assert 1 <= experts_flops(step) / IDEAL_FLOPS <= 1.3
    assert sum(not each.is_optional for each in trades) == 4  # There and back, each way.
    assert not any(EXPERT_WIDTH in array.shape for each in others for array in each.outputs)
    assert_the_blocks_products_are_cublaslts_in_fp8(step)


@pytest.mark.release
@pytest.mark.parametrize(
    ("target", "key"),
    [("h100-1", "seed=0"), ("b200-8", "compute.remat=full"), ("h100-8", "mesh.tensor=2")],
)
def test_a_dense_models_products_are_fp8_on_any_mesh(target, key):
    keys = ("compute.matmul=fp8", "data.seq_len=640", "model.layers=3", key)
    step = offline.compile_step(target, *SMALL, *keys)
    assert_the_blocks_products_are_cublaslts_in_fp8(step)


def test_with_a_row_on_eight_gpus_each_holds_under_a_fifth_of_its_activations():
    keys = (
        *SMALL,
        "model.layers=2",
        "model.window=4096",
        "data.seq_len=16384",
        "train.batch_size=1",
    )
    alone = offline.compile_step("h100-1", *keys)
    spread = offline.compile_step("h100-8", *keys, "mesh.context=8")

    print(f"{spread.bytes / alone.bytes:.3f} of the memory")
    assert spread.bytes < alone.bytes / 5  # Nearly all of it is activations.
    assert attention(spread) == attention(alone) == ({("fmhaSoftmax", "PADDING_CAUSAL")}, 1)


@pytest.mark.release
def test_a_long_row_with_any_number_of_documents_gets_no_dense_mask():
    keys = ("data.seq_len=131072", "train.batch_size=1", "mesh.context=8")
    assert offline.compile_step("h100-8", *SMALL, *keys, capacity=None).bytes < 131_072**2 / 8


@pytest.mark.release
@pytest.mark.parametrize("recipe", FOR_A_CLUSTER)
@pytest.mark.parametrize("gbps", [100, 3200])
def test_a_recipe_for_a_cluster_takes_the_estimated_memory_at_a_reduced_depth(recipe, gbps):
    gpus, work = offline.machine("h100-64"), offline.workload(recipe, f"mesh.link_gbps={gbps}")
    layout = offline.first_that_fits(work, gpus)
    keys = [f"{key}={value}" for key, value in keys_of(layout).items()]
    step = offline.compile_step("h100-64", recipe, *keys, "model.layers=4", "compute.interleave=1")

    whole = estimate(work, layout) / 2**30
    print(f"{recipe}: {layout.mesh}, remat {layout.compute.remat}, {whole:.1f} GiB at full depth")
    print(f"{step.bytes / 2**30:.2f} GiB, estimated at {step.estimate / 2**30:.2f}")
    assert_the_estimate_is_near(step)
