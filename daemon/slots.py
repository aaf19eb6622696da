"""The snapshot buffers, and who may use which. The daemon owns them, so they outlive the ranks."""

import contextlib
from collections import Counter
from pathlib import Path

import psutil

from traind.core.files import memory_file
from traind.core.messages import SLOTS, Staged

_SPARE_BYTES = 256 << 20
# A cgroup's limit, its use, and the part of the use that the kernel can take back: v2, then v1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def create_buffers(ranks: int) -> list[tuple[int, ...]]:
    """Descriptors by rank and slot. They take no memory until a rank writes to them."""
    return [
        tuple(memory_file(f"traind-snapshot-{rank}-{slot}") for slot in range(SLOTS))
        for rank in range(ranks)
    ]


class Slots:
    def __init__(self) -> None:
        self.usable = 1
        """The second slot is used only once it is known to fit."""
        self._whole: dict[int, Staged] = {}  # oldest first
        self._pins: Counter[int] = Counter()
        self._granted: int | None = None

    @property
    def newest(self) -> Staged | None:
        return next(reversed(self._whole.values()), None)

    def grant(self) -> int | None:
        """A slot for the next snapshot, unless the ranks have one or the writer needs them all."""
        free = [slot for slot in range(self.usable) if not self._pins[slot]]
        if self._granted is not None or not free:
            return None
        ages = {slot: age for age, slot in enumerate(self._whole, start=1)}
        self._granted = min(free, key=lambda slot: ages.get(slot, 0))  # empty, else the oldest
        return self._granted

    def revoke(self) -> None:
        """The ranks are gone."""
        self._granted = None

    def overwriting(self, slot: int) -> None:
        self._whole.pop(slot, None)

    def filled(self, staged: Staged) -> None:
        self._whole[staged.slot] = staged
        self._granted = None

    def clear(self) -> None:
        self._whole, self.usable = {}, 1

    def drop_after(self, step: int) -> None:
        self._whole = {slot: s for slot, s in self._whole.items() if s.progress.step <= step}

    def pin(self, slot: int) -> None:
        assert slot != self._granted
        self._pins[slot] += 1

    def unpin(self, slot: int) -> None:
        self._pins[slot] -= 1


def fits_in_memory(size: int, available: int) -> bool:
    """Whether one more buffer leaves the job room to breathe."""
    return available >= size + max(size // 4, _SPARE_BYTES)


def available_memory(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """Bytes left on the machine, and under the limit of each cgroup that this process is in."""
    room = [psutil.virtual_memory().available]
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {line.split(":", 2)[1]: Path(line.split(":", 2)[2]) for line in lines}
    for controller, limit_file, use_file, cache_name in _CGROUP_FILES:
        group = groups.get(controller, Path("/"))
        for ancestor in (group, *group.parents):
            folder = cgroups / controller / ancestor.relative_to("/")
            with contextlib.suppress(OSError, ValueError, KeyError):  # absent, or "max"
                limit, use = (int((folder / name).read_text()) for name in (limit_file, use_file))
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                shared = stat.get("total_shmem", stat.get("shmem", 0))
                room.append(limit - use + int(stat[cache_name]) - int(shared))
    return min(room)
