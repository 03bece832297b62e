"""Grouping and batching. Groups are ordered by their first item, and items keep their order within a group."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar, cast

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Items = TypeVar("Items", bound=Sequence)


def split_batches(items: Items, batch_size: int) -> list[Items]:
    """Return consecutive slices of `items` with `batch_size` items. The last slice may be shorter."""
    if batch_size < 1:
        raise ValueError(f"Expected `batch_size` to be at least 1, but got {batch_size}.")
    return [cast(Items, items[start : start + batch_size]) for start in range(0, len(items), batch_size)]


def group_by_key(items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the items for each key. Unlike in `itertools.groupby`, equal keys need not be adjacent."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def batch_by_key(
    items: Iterable[Item], get_key: Callable[[Item], Key], batch_size: int | Callable[[Key], int]
) -> list[list[Item]]:
    """Return batches of items with equal keys. `batch_size` is the maximum size, or computes it from the key."""
    batches = []
    for key, group in group_by_key(items, get_key).items():
        batches += split_batches(group, batch_size(key) if callable(batch_size) else batch_size)
    return batches


def batch_indices_by_key(keys: Sequence[Key], batch_size: int | Callable[[Key], int]) -> list[list[int]]:
    """Return batches of the indices at which `keys` has equal values. See `batch_by_key`."""
    return batch_by_key(range(len(keys)), lambda index: keys[index], batch_size)
