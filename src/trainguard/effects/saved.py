"""The state of one object, saved so that a change can be seen and taken back."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Literal

from torch import Tensor

Later = Callable[[], None]


class Saved:
    # How many values of tensors and arrays it has copied.
    size = 0
    # The copy, if it is a tensor.
    tensor: Tensor | None = None
    # A table stands for any object with attributes or keys, which holds the other kinds.
    kind: Literal["table", "list", "other"] = "other"

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def changes(self) -> Collection[Any]:
        """The keys that have changed. What has no keys gives `None` for one."""
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def is_spoilt(self) -> bool:
        """Whether it has taken in a value that is not finite. It may wait for a device."""
        return False

    def take_back(self, rows: Collection[int]) -> list[Later]:
        """As `restore`, after a skipped call. The loop may be about to read what that has left,
        so such a part is only returned, and takes itself back later if it is still there.
        `rows` are the sizes by which an array shows that it has an entry for each row.
        """
        self.restore()
        return []

    def has_handed_over(self) -> bool:
        """Whether outputs have been left for another call, or those of another were used up."""
        return False

    def has_grown(self) -> bool:
        """For a list: whether entries have been appended, and none has been replaced."""
        return False

    def has_new_arrays(self) -> bool:
        """For a list: whether more than single numbers have been added to it."""
        return False

    def forget_first_run(self) -> bool:
        """After a second run of a call: from now on it restores the state before the first.

        Returns whether that state can be told from what the second run did.
        """
        return False
