"""The values of meta tensors that do not depend on weights or activations: positions, masks, lengths, schedules.

Nothing is worked out until code asks. Until then a storage only carries the recipe that would make it.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from ..core.errors import AssumptionWarning, NeedsValuesError
from ..runtime import internals

LARGEST_BYTES = 2**28
_CACHED_BYTES = 2**20
_seeds = itertools.count()


class Layout(NamedTuple):
    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tensor.shape, tensor.stride(), tensor.dtype, int(tensor.storage_offset()))

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=internals.META if storage.device.type == "meta" else "cpu")
        return empty.set_(storage, self.offset, self.shape, self.stride)


class Recipe:
    """How to fill one storage: ``make`` is given the real tensors that ``inputs`` stand for."""

    __slots__ = ("assumption", "inputs", "make", "nbytes", "result")

    def __init__(
        self,
        make: Callable[[list[torch.Tensor]], torch.UntypedStorage],
        inputs: Sequence[tuple[Recipe, Layout]],
        nbytes: int,
        assumption: str = "",
    ) -> None:
        self.make, self.inputs, self.nbytes = make, inputs, nbytes
        self.assumption: str = assumption or next((recipe.assumption for recipe, _ in inputs if recipe.assumption), "")
        self.result: torch.UntypedStorage | None = None

    def evaluate(self) -> torch.UntypedStorage:
        done: dict[Recipe, torch.UntypedStorage] = {}
        pending = [self]  # not recursion: a loop of in-place writes makes a long chain
        while pending:
            recipe = pending.pop()
            if recipe.result is not None:
                done[recipe] = recipe.result
            elif recipe.nbytes > LARGEST_BYTES:
                raise NeedsValuesError(f"the code reads values made from a tensor of {recipe.nbytes:,} bytes. {ADVICE}")
            elif missing := [source for source, _ in recipe.inputs if source not in done]:
                pending += [recipe, *missing]
            elif recipe not in done:
                done[recipe] = recipe.make([layout.over(done[source]) for source, layout in recipe.inputs])
                if recipe is self or recipe.nbytes <= _CACHED_BYTES:
                    recipe.result, recipe.inputs = done[recipe], ()
        return done[self]


ADVICE = "A run on shapes alone does not have them. For a real run, use analyze(..., real=True) outside shape_only()."

# By storage, so that views share a recipe and an in-place write replaces it for all of them.
_recipes: dict[int, tuple[Recipe, Any]] = {}


def recipe_of(tensor: torch.Tensor) -> Recipe | None:
    found = _recipes.get(internals.storage_id(tensor))
    return found[0] if found else None


def assign(tensor: torch.Tensor, recipe: Recipe | None) -> None:
    if recipe is None:
        _recipes.pop(internals.storage_id(tensor), None)
    else:
        _recipes[internals.storage_id(tensor)] = recipe, internals.weak_storage(tensor)


def forget_dead() -> None:
    for key in [key for key, (_, storage) in list(_recipes.items()) if storage.expired()]:
        _recipes.pop(key, None)


def living() -> set[int]:
    """The storages with values that still exist."""
    return {key for key, (_, storage) in list(_recipes.items()) if not storage.expired()}


def sources(tensors: Sequence[torch.Tensor]) -> list[tuple[Recipe, Layout]] | None:
    """What a recipe needs to know of these tensors, or None if one of them has no values."""
    found = []
    for tensor in tensors:
        recipe = recipe_of(tensor)
        if recipe is None:
            return None
        found.append((recipe, Layout.of(tensor)))
    return found


def copy_of(real: torch.Tensor) -> Recipe:
    storage = real.untyped_storage()
    return Recipe(lambda _: storage.cpu(), (), storage.nbytes())


def result_of(
    run: Callable[[list[torch.Tensor]], torch.Tensor],
    inputs: Sequence[tuple[Recipe, Layout]],
    output: torch.Tensor,
    *,
    random: bool = False,
    assumption: str = "",
) -> Recipe:
    layout, seed = Layout.of(output), next(_seeds)

    def make(tensors: list[torch.Tensor]) -> torch.UntypedStorage:
        state = torch.get_rng_state()
        try:
            if random:
                torch.default_generator.manual_seed(seed)
            result = run(tensors)
        finally:
            torch.set_rng_state(state)
        if result.stride() == layout.stride and not result.storage_offset() and result.dtype == layout.dtype:
            return result.untyped_storage()
        return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype).copy_(result).untyped_storage()

    return Recipe(make, inputs, output.untyped_storage().nbytes(), assumption)


def written_by(run: Callable[[list[torch.Tensor]], Any], inputs: Sequence[tuple[Recipe, Layout]], index: int) -> Recipe:
    """After ``run`` has written into input ``index``. It writes into a copy, as older recipes may read the original."""

    def make(tensors: list[torch.Tensor]) -> torch.UntypedStorage:
        storage = tensors[index].untyped_storage().clone()
        tensors[index] = Layout.of(tensors[index]).over(storage)
        run(tensors)
        return storage  # type: ignore[no-any-return]

    return Recipe(make, inputs, inputs[index][0].nbytes)


def read(tensor: torch.Tensor, asked_by: str) -> torch.Tensor:
    """A real tensor with the values of this one."""
    if not tensor.is_meta:
        return tensor
    with internals.tracing_suspended():
        recipe = recipe_of(tensor)
        if recipe is None:
            raise NeedsValuesError(
                f"the code's control flow needs real values: {asked_by} reads a tensor of shape {tuple(tensor.shape)} "
                f"that depends on weights or activations. {ADVICE}"
            )
        if recipe.assumption:
            _listener.get()(recipe.assumption)
        with (
            internals.without_dispatch_modes(),
            internals.without_function_modes(),
            torch.autocast("cpu", enabled=False),
        ):
            return Layout.of(tensor).over(recipe.evaluate())


def _warn(sentence: str) -> None:
    warnings.warn(sentence, AssumptionWarning, stacklevel=2)


_listener: ContextVar[Callable[[str], Any]] = ContextVar("listener", default=_warn)


@contextmanager
def assumptions_go_to(listener: Callable[[str], Any]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
