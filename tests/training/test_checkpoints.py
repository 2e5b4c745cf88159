"""Snapshots and the files that they become. test_train.py and test_surviving.py resume from them."""

import errno
import os
import threading

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastimagenet.distributed.world import World
from fastimagenet.models import weight_files
from fastimagenet.models.weight_files import DTYPE_NAMES, Description, Position, file_pieces, write_tensors
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.checkpoint import Checkpointer, SnapshotBuffers, snapshot
from fastimagenet.utils.files import sole_writer

DESCRIPTION = Description(arch="resnet18", classes=["a", "b"], val_size=32, val_source="full", rect_val=False)


def live_state(device):
    flat = torch.arange(100.0, device=device)
    return {
        "channels_last": flat.as_strided((2, 3, 2, 2), (12, 1, 6, 3), 8),
        "bias": flat[40:45],
        "tied": flat[40:45],
        "every other": flat[50::2],
        "half": torch.linspace(-1, 1, 7, device=device).half()[2:],
        "brain": torch.linspace(-1, 1, 7, device=device).bfloat16(),
        "count": torch.tensor(2**40 + 1, device=device),
        "mask": torch.tensor([True, False, True], device=device),
        "empty": torch.empty(0, 3, device=device),
        "on the host": torch.tensor(3.0),
    }


def expected_of(live):
    return {name: (each.float() if each.is_floating_point() else each).cpu().clone() for name, each in live.items()}


@pytest.fixture
def writer(tmp_path):
    with Checkpointer(tmp_path, World(torch.device("cpu"))) as checkpointer:
        yield checkpointer


SAFETENSORS = tuple(map(int, safetensors.__version__.split(".")[:2]))
# Older versions of the library cannot write these.
LATER_DTYPES = {torch.uint64, torch.uint32, torch.uint16, torch.complex64} if SAFETENSORS < (0, 7) else set()
dtypes = st.sampled_from([dtype for dtype in DTYPE_NAMES if dtype not in LATER_DTYPES])
kinds = st.tuples(dtypes, st.lists(st.integers(0, 3), max_size=3))


@given(st.dictionaries(st.text(max_size=4), kinds, max_size=12), st.text())
def test_the_bytes_are_the_librarys(described, note):
    tensors = {name: torch.randint(100, shape).to(dtype) for name, (dtype, shape) in described.items()}
    tensors["always"] = torch.ones(2)
    metadata = {"note": note}  # only one, since the library writes several in a random order
    assert b"".join(file_pieces(tensors, metadata)) == safetensors.torch.save(tensors, metadata)


@pytest.mark.parametrize("kept_buffers", [False, True])
def test_a_snapshot_holds_the_values_of_its_moment(device, kept_buffers):
    live = live_state(device)
    expected = expected_of(live)
    finish = SnapshotBuffers().begin(live) if kept_buffers else snapshot(live).copy
    for tensor in live.values():
        tensor.zero_()
    taken = finish()
    torch.testing.assert_close(taken, expected, rtol=0, atol=0)
    assert all(tensor.is_contiguous() for tensor in taken.values())


def test_buffers_are_kept_until_the_state_changes_shape(device):
    buffers = SnapshotBuffers()
    first, second, longer = (
        buffers.begin({"weight": torch.full((length,), value, device=device)})()["weight"]
        for length, value in ((4, 1.0), (4, 2.0), (5, 3.0))
    )
    assert first.data_ptr() == second.data_ptr()
    assert (second.tolist(), longer.tolist()) == ([2] * 4, [3] * 5)
    assert longer.is_pinned() == (device == "cuda")


def test_training_on_changes_no_checkpoint_that_is_being_written(device, writer, tmp_path, monkeypatch):
    moved_on, write = threading.Semaphore(0), weight_files.write_atomically
    monkeypatch.setattr(weight_files, "write_atomically", lambda *given: moved_on.acquire(timeout=60) and write(*given))
    live, expected = live_state(device), []
    writer.reserve(live)
    for step in range(2):
        expected.append(expected_of(live))
        writer.save(DESCRIPTION, Position(step=step), live)
        live["bias"] += 1
        moved_on.release()
    writer.wait()
    saved = [weight_files.read_checkpoint(path) for path in RunFolder(tmp_path).checkpoints()]
    torch.testing.assert_close([each.tensors for each in saved], expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_saving_never_waits_for_the_gpu(writer):
    live = live_state("cuda")
    writer.reserve(live)
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)  # cycles
    busy = torch.cuda.current_stream().record_event()
    writer.save(DESCRIPTION, Position(), live)
    assert not busy.query()
    writer.wait()


def test_a_file_is_synced_under_its_partial_name_and_has_the_usual_mode(tmp_path, monkeypatch):
    listings = []
    monkeypatch.setattr(os, "fsync", lambda _: listings.append(os.listdir(tmp_path)))
    write_tensors(tmp_path / "weights", {"a": torch.ones(3)}, DESCRIPTION)
    assert listings == [["weights.partial"], ["weights"]]
    (tmp_path / "other").touch()
    assert (tmp_path / "weights").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_full_disk_is_named_and_leaves_the_old_file(tmp_path):
    (tmp_path / "weights").write_text("old")
    (tmp_path / "weights.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match="weights") as failure:
        write_tensors(tmp_path / "weights", {"a": torch.ones(10**5)}, DESCRIPTION)
    assert failure.value.errno == errno.ENOSPC
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"weights": "old"}


def test_a_folder_that_is_renamed_while_it_is_pruned_keeps_its_checkpoints(tmp_path):
    with sole_writer(tmp_path / "run") as held:
        folder = RunFolder(held)
        folder.checkpoints_path.mkdir()
        for epoch in range(3):
            folder.checkpoint_path(epoch, 0).touch()
        kept = folder.checkpoints()[1:]
        (tmp_path / "run").rename(tmp_path / "renamed")
        folder.keep_checkpoints(kept)
        assert [each.name for each in folder.checkpoints()] == [each.name for each in kept]
