"""The few numbers of each event that are needed, in arrays: a trace may hold millions."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..core.errors import InputError
from ..kernels import dispatched

OP_FIELDS = 6  # start and end in ns, thread, signature, sequence number, external id
KERNEL_FIELDS = 6  # start, end, signature, correlation, external id, whether it computes (and is no copy)
LAUNCH_FIELDS = 3  # correlation, time, thread

_DEVICE_WORK = {"kernel": 1, "Kernel": 1, "gpu_memcpy": 0, "gpu_memset": 0}
_RUNTIME = {"cuda_runtime", "cuda_driver", "Runtime", "xpu_runtime"}
_OUTER = ("aten::outer", "aten::ger")  # a product, where it is the gradient of one
_STEP = "ProfilerStep#"


class Signature(NamedTuple):
    """What events that cost the same have in common."""

    name: str
    dims: Any = None
    types: Any = None
    scalars: Any = None
    is_kernel: bool = False


class Timeline:
    def __init__(self) -> None:
        self.ops, self.kernels, self.launches = array("q"), array("q"), array("q")
        self.signatures: list[Signature] = []
        self.steps: list[tuple[int, int, str]] = []
        self.devices: set[Any] = set()
        self.device_names: dict[Any, str] = {}
        self.rank: int | None = None
        self.world_size: int | None = None
        self._indices: dict[Any, int] = {}
        self._threads: dict[Any, int] = {}
        self._needs_shapes: dict[str, bool] = {}

    def read(self, events: Iterable[Mapping[str, Any]]) -> Timeline:
        """Events in the form of a Chrome trace."""
        for event in events:
            try:
                category = event.get("cat")
                if category == "cpu_op" or category == "Operator":
                    self._add_op(event)
                elif category in _RUNTIME:
                    self._add_launch(event)
                elif category in _DEVICE_WORK:
                    self._add_kernel(event, _DEVICE_WORK[category])
                elif category == "user_annotation" and event["name"].startswith(_STEP):
                    self._add_op(event)
            except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
                if not isinstance(error, InputError):
                    raise InputError(f"not a torch.profiler trace: it has the event {event!r:.150}") from error
                raise
        return self

    def _add_op(self, event: Mapping[str, Any]) -> None:
        name, args, start = event["name"], event.get("args", {}), round(event["ts"] * 1000)
        end = start + round(event["dur"] * 1000)
        needs_shapes = self._needs_shapes.get(name)
        if needs_shapes is None:
            if name.startswith(_STEP):
                return self.steps.append((start, end, name.removeprefix(_STEP)))
            op = dispatched(name)
            needs_shapes = self._needs_shapes[name] = op is not None and (not op.kernel.free or name in _OUTER)
        if needs_shapes:
            fields = args.get("Input Dims"), args.get("Input type"), args.get("Concrete Inputs")
            index = self._index(name + repr(fields), name, *fields)
        else:
            index = self._index(name, name)
        thread = self._threads.setdefault((event["pid"], event["tid"]), len(self._threads))
        # A backward node names the thread of its forward op. Its number is stored below -1, to tell the two apart.
        number = args.get("Sequence number", -1)
        if number >= 0 and args.get("Fwd thread id"):
            number = -2 - number
        self.ops.extend((start, end, thread, index, number, args.get("External id", 0)))

    def _add_launch(self, event: Mapping[str, Any]) -> None:
        if "GraphLaunch" in event["name"]:
            raise InputError(
                "the trace replays CUDA graphs, which hide their ops and shapes; record a step with graphs off "
                "(for torch.compile, without mode='reduce-overhead' or 'max-autotune')"
            )
        thread = self._threads.setdefault((event["pid"], event["tid"]), len(self._threads))
        self.launches.extend((event.get("args", {}).get("correlation", 0), round(event["ts"] * 1000), thread))

    def _add_kernel(self, event: Mapping[str, Any], computes: int) -> None:
        name, args, start = event["name"], event.get("args", {}), round(event["ts"] * 1000)
        index = self._index((name,), name, None, None, None, True)
        links = args.get("correlation", -1), args.get("External id", 0)
        self.kernels.extend((start, start + round(event["dur"] * 1000), index, *links, computes))
        if computes:
            self.devices.add(args.get("device"))

    def _index(self, key: Any, *fields: Any) -> int:
        index = self._indices.get(key)
        if index is None:
            index = self._indices[key] = len(self.signatures)
            self.signatures.append(Signature(*fields))
        return index
