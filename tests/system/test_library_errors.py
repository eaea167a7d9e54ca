"""Where it can be, each error is raised by the library itself, so that a new wording shows."""

import asyncio

import jax
import jax.numpy as jnp
import pytest
import tensorstore

from jaxpt.system import console


def raised_by(function):
    with pytest.raises(Exception) as caught:
        function()
    return caught.value


def test_too_large_an_array_is_out_of_memory_and_a_wrong_shape_is_not():
    too_large = raised_by(lambda: jnp.ones(2**45).block_until_ready())
    assert console.is_out_of_memory(too_large)
    assert console.is_out_of_memory(raised_by(lambda: bytearray(2**60)))
    assert not console.is_out_of_memory(raised_by(lambda: jnp.ones(2) + jnp.ones(3)))
    assert not console.is_lost_host(too_large)


def test_a_collective_that_fails_is_a_lost_host():
    error = jax.errors.JaxRuntimeError("UNKNOWN: Gloo all-reduce failed: Connection closed by peer")
    assert console.is_lost_host(error)


def test_a_callback_to_a_closed_loop_is_a_late_write():
    loop = asyncio.new_event_loop()
    loop.close()
    assert console.is_late_write(raised_by(lambda: loop.call_soon_threadsafe(print)))
    assert not console.is_late_write(RuntimeError("Another fault"))


def test_a_full_disk_is_named_in_the_systems_words():
    error = OSError(28, "No space left on device", "checkpoints/4")
    assert console.disk_fault(error) == "No space left on device"
    assert console.gist(error) == "No space left on device"
    assert console.disk_fault(FileNotFoundError(2, "No such file or directory")) is None


def test_the_gist_of_a_tensorstore_error_is_one_short_line_with_its_kind(tmp_path):
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/{'long' * 50}"}
    error = raised_by(lambda: tensorstore.open(spec).result())
    gist = console.gist(error)
    assert gist.startswith("NOT_FOUND") and gist.endswith("does not exist")
    assert len(gist) <= 200 < len(str(error))


def test_a_failing_disk_is_unreachable_and_a_missing_or_wrong_file_is_not(tmp_path):
    def read(folder):
        spec = {"driver": "zarr", "kvstore": f"file://{folder}/"}
        return raised_by(lambda: tensorstore.open(spec).result())

    assert not console.is_unreachable(read(tmp_path))
    (tmp_path / ".zarray").write_text("cut")
    assert not console.is_unreachable(read(tmp_path))
    assert not console.is_unreachable(raised_by((tmp_path / "none").read_bytes))

    wrapped = Exception("Encountered error while reading array index")
    wrapped.__cause__ = ValueError("UNAVAILABLE: Error reading gs://a/b: HTTP response code: 503")
    assert console.is_unreachable(wrapped)
    assert console.is_unreachable(OSError(5, "Input/output error"))
