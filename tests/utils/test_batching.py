import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeguard.utils.batching import batch_by_key, batch_indices_by_key, group_by_key, split_batches

WORDS = ["ox", "cat", "a", "dog", "hen", "be"]


def test_split_batches_preserves_order_and_sequence_type():
    assert split_batches([1, 2, 3, 4, 5], 2) == [[1, 2], [3, 4], [5]]
    assert split_batches("abc", 2) == ["ab", "c"]
    assert split_batches([], 2) == []


@pytest.mark.parametrize("batch_size", [0, -1])
def test_nonpositive_batch_size_raises(batch_size):
    with pytest.raises(ValueError, match="batch_size"):
        split_batches(WORDS, batch_size)


def test_groups_are_ordered_by_first_item():
    assert list(group_by_key(WORDS, len).items()) == [(2, ["ox", "be"]), (3, ["cat", "dog", "hen"]), (1, ["a"])]


def test_batch_size_can_depend_on_key():
    assert batch_by_key(WORDS, len, lambda length: length - 1 or 1) == [["ox"], ["be"], ["cat", "dog"], ["hen"], ["a"]]


@given(st.lists(st.integers(0, 3)), st.integers(1, 4))
def test_index_batches_partition_input_by_key(keys, batch_size):
    batches = batch_indices_by_key(keys, batch_size)
    assert sorted(index for batch in batches for index in batch) == list(range(len(keys)))
    for batch in batches:
        assert 1 <= len(batch) <= batch_size
        assert len({keys[index] for index in batch}) == 1
