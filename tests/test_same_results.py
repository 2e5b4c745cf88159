"""The comparison in benchmarks/same_results.py notices every kind of difference."""

import torch

from benchmarks.same_results import differences, digest


def test_findings_equal_their_own_json():
    assert differences({"a": {"b": [1, 2], "c": None}}, {"a": {"c": None, "b": (1, 2)}}) == []


def test_changed_lost_and_new_values_are_named():
    recorded = {"run": {"changed": 1, "lost": None, "same": "x"}}
    found = {"run": {"changed": 1.0, "new": {}, "same": "x"}}
    assert differences(recorded, found) == [
        "run > changed: was 1, now 1.0",
        "run > lost: was null, now (absent)",
        "run > new: was (absent), now {}",
    ]


def test_a_digest_follows_one_bit_the_shape_the_type_and_the_name():
    zeros = torch.zeros(4, dtype=torch.bfloat16)
    variants = [{"w": zeros}, {"w": -zeros}, {"w": zeros.view(2, 2)}, {"w": zeros.half()}, {"v": zeros}]
    assert len({digest(each) for each in variants}) == len(variants)
    assert digest({"w": zeros.clone()}) == digest({"w": zeros})
