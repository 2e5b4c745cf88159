import os

from fastimagenet.models.weight_files import read_tensors


def test_a_run_in_a_folder_whose_name_is_not_utf8_is_trained_and_read_again(quick_train, tmp_path, monkeypatch):
    (here := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    monkeypatch.chdir(here)
    quick_train(here / "run")
    weights = read_tensors(path := here / "run/model.safetensors")[0]
    path.unlink()
    quick_train(here / "run")  # from its last checkpoint
    again = read_tensors(path)[0]
    assert weights
    assert all(again[name].equal(tensor) for name, tensor in weights.items())
