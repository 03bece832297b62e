import torch

from safeguard.host.conditioning import get_layout


def test_layout_ignores_pack_keys_only_on_request():
    first = (torch.zeros(1, 2, 3), {"guidance": 1.0, "safeguard_example": "first"})
    second = (torch.ones(1, 2, 3), {"guidance": 1.0})
    third = (torch.ones(1, 2, 3), {"guidance": 2.0})
    assert get_layout(first) != get_layout(second)
    assert get_layout(first, ignore_pack_keys=True) == get_layout(second, ignore_pack_keys=True)
    assert get_layout(first, ignore_pack_keys=True) != get_layout(third, ignore_pack_keys=True)
