from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxpt.config.training import CheckpointConfig
from jaxpt.runs.checkpoints import Checkpoints, Damaged, Saver
from jaxpt.system.files import locate

ARRAYS = {
    "count": np.array(7, np.int32),
    "half": np.arange(3).astype(jnp.bfloat16),
    "bytes": np.arange(-3, 3, dtype=np.int8).reshape(2, 3),
    "flags": np.array([True, False, True]),
}


def state(**changed):
    return jax.device_put({"optimizer": {"stateless": {}, "group": {"rule": ARRAYS | changed}}})


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(locate(tmp_path))
    with closing(Saver(checkpoints, CheckpointConfig())) as saver:
        saver.save(4, state())
    return checkpoints


def restored(checkpoints):
    like = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), state()
    )
    return checkpoints.restore(4, like)


def test_any_nested_dict_of_arrays_comes_back_as_it_was(checkpoints):
    def require_same(found, saved):
        assert (found.dtype, found.shape, found.tolist()) == (
            saved.dtype,
            saved.shape,
            saved.tolist(),
        )

    jax.tree.map(require_same, restored(checkpoints), state())


@pytest.mark.parametrize("name", ARRAYS)
def test_one_changed_bit_is_found_in_any_dtype(checkpoints, name):
    path, writer, changed = checkpoints.path(4), ocp.PyTreeCheckpointer(), ARRAYS[name].copy()
    changed.reshape(-1).view(np.uint8)[-1] ^= 1
    recorded = writer.metadata(path).custom_metadata
    writer.save(path, state(**{name: changed}), force=True, custom_metadata=recorded)

    with pytest.raises(Damaged, match=f"checksum of optimizer/group/rule/{name} is wrong"):
        restored(checkpoints)


def test_a_save_cut_short_is_no_step_and_is_all_that_is_cleaned_away(checkpoints, tmp_path):
    for name in ("8.orbax-checkpoint-tmp", "best_12", "best-tmp"):
        (tmp_path / name).mkdir()
    assert checkpoints.steps() == [4]

    checkpoints.remove_unfinished()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["4", "best-tmp", "best_12"]
