import numpy as np
from safetensors.numpy import save

from fastimagenet.runs.run_folder import has_final_weights


def test_only_whole_weights_count(tmp_path):
    whole = save({"a": np.zeros(3, np.float32), "b": np.ones(2)}, {"note": "text"})
    assert not has_final_weights(tmp_path)
    for content in (*(whole[:length] for length in range(len(whole) + 1)), whole + b"\0", bytes(len(whole))):
        (tmp_path / "model.safetensors").write_bytes(content)
        assert has_final_weights(tmp_path) == (content == whole)
