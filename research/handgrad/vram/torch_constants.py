"""The values of those fake tensors that depend on no input, parameter or random number, such as masks and positions.

Models branch on them. For example, `nn.TransformerEncoder` compares its mask with a causal one to choose a kernel.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

_MOST_ELEMENTS = 2**26  # those of a mask for 8,192 tokens


class Constants:
    def __init__(self) -> None:
        self._storages = WeakIdKeyDictionary()  # a real one for each fake one, so that views share their values

    def _is_known(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages if isinstance(tensor, FakeTensor) else not tensor.is_meta

    def _real(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, FakeTensor):
            return tensor.clone()  # a global of the user's, which must stay as it is
        place = self._storages[tensor.untyped_storage()], tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(*place)

    def add(self, fake: Tensor, values: Tensor) -> None:
        if not values.is_meta and not self._is_known(fake) and fake.numel() <= _MOST_ELEMENTS:
            with _disable_current_modes(), torch.no_grad():
                self._storages[fake.untyped_storage()] = torch.UntypedStorage(fake.untyped_storage().nbytes())
                self._real(fake).copy_(values)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs the operation on the fake tensors, and on their values too if all those are known."""

        def on_values() -> Any:
            with _disable_current_modes():
                real_args, real_kwargs = tree_map_only(Tensor, self._real, (args, kwargs))
                return op(*real_args, **real_kwargs)

        is_known = torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.name()
        is_known = is_known and all(map(self._is_known, _tensors((args, kwargs))))
        if is_known and torch.Tag.data_dependent_output in op.tags:
            return on_values()
        results = _tensors(result := op(*args, **kwargs))
        if is_known and results and all(fake.numel() <= _MOST_ELEMENTS for fake in results):
            for fake, values in zip(results, _tensors(on_values()), strict=True):
                self.add(fake, values)
        elif op._schema.is_mutable:
            for fake in results:
                self._storages.pop(fake.untyped_storage(), None)
        return result

    @contextlib.contextmanager
    def shown_to_transformers(self) -> Iterator[None]:
        """That library asks whether a tensor is fake, and if so makes masks that a real run would do without."""
        library = sys.modules.get("transformers.utils.import_utils")
        with contextlib.ExitStack() as stack:
            if hasattr(library, "is_fake_tensor"):
                stack.enter_context(mock.patch.object(library, "is_fake_tensor", lambda a: not self._is_known(a)))
            yield


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
