"""Ties each kernel on the device to the op that launched it, and puts the ops in order."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator

import numpy as np
import numpy.typing

from .timeline import KERNEL_FIELDS, LAUNCH_FIELDS, OP_FIELDS, Timeline

_TF32 = re.compile(r"[tx]f32|tensorop_s\d+gemm_(?!b?f16)", re.IGNORECASE)
_BATCH = 2**16
_START, _END, _THREAD, _SIGNATURE, _SEQUENCE_NUMBER, _EXTERNAL_ID = range(OP_FIELDS)
_CORRELATION = 0  # the first column of a launch

Integers = np.typing.NDArray[np.int64]


def _table(numbers: array[int], fields: int) -> Integers:
    return np.frombuffer(numbers, np.int64).reshape(-1, fields)


def _find(wanted: Integers, keys: Integers) -> Integers:
    """Where each of ``wanted`` is among ``keys``, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys)
    found = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
    return np.where(keys[found] == wanted, found, -1)


class Linked:
    def __init__(self, timeline: Timeline) -> None:
        ops, launches = _table(timeline.ops, OP_FIELDS), _table(timeline.launches, LAUNCH_FIELDS)
        start, end, signature, correlation, external, computes = _table(timeline.kernels, KERNEL_FIELDS).T
        # Some releases write the correlation where the external id belongs.
        owner = np.where((external > 0) & (external != correlation), _find(external, ops[:, _EXTERNAL_ID]), -1)
        launch = _find(correlation, launches[:, _CORRELATION])
        loose = (owner < 0) & (launch >= 0)
        # A kernel that names no op becomes an event of its own at its launch, inside whatever was running then.
        _, time, thread = launches[launch[loose]].T
        owner[loose] = len(ops) + np.arange(len(time))
        extra = np.stack([time, time, thread, signature[loose], np.full_like(time, -1), time], axis=1)
        self._ops = ops = np.concatenate([ops, extra]) if len(extra) else ops
        owned = owner >= 0
        self._device_ns = np.bincount(owner[owned], (end - start)[owned], len(ops)).astype(np.int64)
        tf32 = [index for index, each in enumerate(timeline.signatures) if each.is_kernel and _TF32.search(each.name)]
        self._is_tf32 = np.bincount(owner[owned & np.isin(signature, tf32)], minlength=len(ops))
        is_kernel = computes > 0
        self.on_device = bool(is_kernel.any())
        self.earlier_ns = int((end - start)[is_kernel & ~owned].sum())  # launched before the trace began
        if self.on_device:
            launched = np.where(owned, ops[owner, _START], -1) if len(ops) else owner
            self._spans = launched[is_kernel], start[is_kernel], end[is_kernel]
        else:
            self._spans = ops[:, _START], ops[:, _START], ops[:, _END]
        self._by_launch = np.argsort(self._spans[0])

    def seconds(self, launched: tuple[int, int] | None = None) -> float:
        """The span of the device's work: all of it, or what was launched in an interval."""
        times, start, end = self._spans
        if launched:
            first, last = np.searchsorted(times, launched, sorter=self._by_launch)
            start, end = start[self._by_launch[first:last]], end[self._by_launch[first:last]]
        return float(end.max() - start.min()) / 1e9 if len(start) else 0.0

    def events(self) -> Iterator[list[int]]:
        """Start, end, thread, signature, sequence number, device time and TF32, with outer events first."""
        order = np.lexsort((-self._ops[:, _END], self._ops[:, _START]))
        for first in range(0, len(order), _BATCH):
            at = order[first : first + _BATCH]
            yield from np.column_stack([self._ops[at, :_EXTERNAL_ID], self._device_ns[at], self._is_tf32[at]]).tolist()
