"""Measures how large batches are, and how much more they drag through shared memory.

It runs in each reading process.
"""

from array import array
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

from loaderdoctor.checking.detectors.base import Detector
from loaderdoctor.checking.job import MOST_ROWS
from loaderdoctor.frameworks.pytorch.tensors import are_shared_by_descriptor, is_tensor, liveness_of
from loaderdoctor.model import averages
from loaderdoctor.model.harms import BatchSizes, StorageSent
from loaderdoctor.model.secrets import redact
from loaderdoctor.objects.arrays import byte_count, is_array, is_readable, storage_of
from loaderdoctor.objects.batches import describe_largest_array, position_of_largest
from loaderdoctor.objects.fields import leaves
from loaderdoctor.objects.indices import label

_MOST_LEAVES = 5000
_STORAGES_REMEMBERED = 64


def _arrays(obj: Any) -> list[tuple[str, Any]]:
    """The path and value of each array or tensor in a batch."""
    return [(path, value) for path, value in islice(leaves(obj), _MOST_LEAVES) if is_array(value)]


class Batches(Detector):
    """Records the size of each batch, and of the storages behind its tensors."""

    looks_for = "the sizes of batches"

    def start(self) -> None:
        # Each of these arrays has an entry for every batch.
        self._sizes = array("q")
        self._tensor_bytes = array("q")
        self._storages = array("q")
        self._used_bytes = array("q")
        self._sent_bytes = array("q")
        self._largest: tuple[int, str | None, str] = 0, None, ""
        """The largest batch: its bytes, its largest sample's label, and its largest array."""
        self._on_the_way: dict[int, Callable[[], bool]] = {}
        """By address, whether each storage that was sent lately still exists."""
        self._sent: Counter[str] = Counter()
        """The bytes sent, by field."""

    def _note_storage(self, tensors: list[tuple[str, Any]]) -> None:
        """Count the bytes that a batch's tensors use, and those that sending them would copy."""
        held = ((path, storage_of(value)) for path, value in tensors)
        storages = {storage.data_ptr(): (path, storage) for path, storage in held}
        used = sum(byte_count(value) for _, value in tensors)
        sent = 0
        earlier = {address: exists for address, exists in self._on_the_way.items() if exists()}
        self._on_the_way = dict(list(earlier.items())[-_STORAGES_REMEMBERED:])
        for address, (path, storage) in storages.items():
            # A storage is copied once, as it is first sent. After that it goes by reference.
            if not storage.is_shared() and address not in earlier:
                self._on_the_way[address] = liveness_of(storage)
                sent += storage.nbytes()
                self._sent[path] += storage.nbytes()
        self._used_bytes.append(used)
        self._sent_bytes.append(sent)
        self._tensor_bytes.append(max(used, sent))
        self._storages.append(len(storages))

    def after_batch(self, batch: Any, samples: list[Any], indices: list[Any]) -> None:
        if len(self._sizes) >= MOST_ROWS:
            return
        arrays = _arrays(batch)
        size = sum(byte_count(value) for _, value in arrays)
        self._sizes.append(size)
        self._note_storage(
            [(path, value) for path, value in arrays if is_tensor(value) and is_readable(value)]
        )
        if size > self._largest[0]:
            index = None
            if len(samples) >= len(indices) and not self.reading.is_stream:
                index = label(indices[position_of_largest(samples[: len(indices)])])
            self._largest = size, index, describe_largest_array(batch)

    def at_epoch_end(self) -> None:
        if not self._sizes:
            return
        tensor_bytes = int(averages.median(self._tensor_bytes))
        storages = int(averages.median(self._storages))
        _, index, shapes = self._largest
        by_descriptor = are_shared_by_descriptor()
        self.record(BatchSizes(self._sizes, tensor_bytes, storages, index, shapes, by_descriptor))
        if self.reading.in_worker and sum(self._sent_bytes) > sum(self._used_bytes):
            field = redact(self._sent.most_common(1)[0][0])
            self.record(StorageSent(field, self._used_bytes, self._sent_bytes))
