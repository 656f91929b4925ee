"""Keep the kernels that were used last. A compiled one holds most of a megabyte."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

MOST_KERNELS = 96


class KernelCache(Generic[T]):
    """A kernel that is dropped lives on for as long as a thread is running it."""

    def __init__(self) -> None:
        self._kernels: OrderedDict[Hashable, T] = OrderedDict()
        self._looking_up = threading.Lock()
        self._making = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Each is made once. Those that are there do not wait for one that is being made."""
        with self._looking_up:
            if (kernel := self._kernels.get(key)) is not None:
                self._kernels.move_to_end(key)
                return kernel
        with self._making:
            if (kernel := self._kernels.get(key)) is None:
                kernel = make()
                with self._looking_up:
                    self._kernels[key] = kernel
                    if len(self._kernels) > MOST_KERNELS:
                        self._kernels.popitem(last=False)
        return kernel
