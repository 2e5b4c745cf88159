import os

from support import FASTIMAGENET, run

from fastimagenet.models.weight_files import read_tensors


def test_a_run_in_a_folder_whose_name_is_not_utf8_is_trained_and_read_again(store, recipe, tmp_path):
    (here := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    command = (*FASTIMAGENET, "train", store, "--schedule", recipe, "--out", here / "run", "--device=cpu")
    run(*command, cwd=here, errors="replace").ok()
    weights = read_tensors(path := here / "run/model.safetensors")[0]
    path.unlink()
    run(*command, cwd=here, errors="replace").ok()  # from its last checkpoint
    again = read_tensors(path)[0]
    assert weights
    assert all(again[name].equal(tensor) for name, tensor in weights.items())
