import numpy as np
import torch
from torch import nn

from gradmark import Op
from gradmark.tensors.making import make_inputs
from gradmark.tensors.sharing import digest_of, save_leaves, with_saved_leaves


def made(arguments, reference):
    return make_inputs(Op("op", inputs=arguments, reference=reference), (3,), {}, torch.float32)


def test_every_kind_of_value_is_passed_on_with_its_layout(tmp_path):
    def arguments(n):
        return lambda s: (torch.randn(n, 2).T, np.arange(n), n, {"k": [n]}, nn.Linear(n, 2))

    old, new = (made(arguments(n), lambda *given: given) for n in (3, 7))
    save_leaves(new, tmp_path / "saved")
    shared = with_saved_leaves(old, tmp_path / "saved")
    assert digest_of(old) != digest_of(new) == digest_of(shared)
    assert shared.leaves[1].tolist() == [*range(7)] and isinstance(shared.leaves[1], np.ndarray)


def test_a_new_argument_shifts_no_other(tmp_path):
    old = made(lambda s: (torch.zeros(s), torch.zeros(s)), lambda x, w: x)
    new = made(lambda s: tuple(torch.full(s, x) for x in (1.0, 2.0, 3.0)), lambda x, bias, w: x)
    save_leaves(new, tmp_path / "saved")
    assert [float(x[0]) for x in with_saved_leaves(old, tmp_path / "saved").leaves] == [1, 3]
