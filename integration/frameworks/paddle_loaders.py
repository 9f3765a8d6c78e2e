"""Paddle loaders, healthy and faulty."""

import numpy as np
from paddle.io import DataLoader, IterableDataset, get_worker_info

from fixtures.scratch import scratch_file
from integration.frameworks import sources


def loader(dataset, **settings):
    return DataLoader(dataset, batch_size=4, num_workers=2, **settings)


def of(source, **settings):
    return lambda: loader(source(), **settings)


class RecDataset(IterableDataset):
    """In PaddleRec's style: a list of files, and no word of workers."""

    def __init__(self):
        self.file_list = [scratch_file(f"part-{number}") for number in range(2)]
        for number, file in enumerate(self.file_list):
            file.write_text("".join(f"{4 * number + row}\n" for row in range(4)))

    def files(self):
        return self.file_list

    def __iter__(self):
        for file in self.files():
            with open(file) as lines:
                for line in lines:
                    yield [np.full(4, int(line), np.float32), np.array([int(line)])]


class ShardedRecDataset(RecDataset):
    def files(self):
        info = get_worker_info()
        return self.file_list[info.id :: info.num_workers] if info else self.file_list


def failing_init(worker_id):
    raise KeyError("no such shard")


rows, with_lambda = of(sources.Rows, shuffle=True), of(sources.WithLambda)
persistent = of(sources.Rows, persistent_workers=True)
global_generator, sharded = of(sources.GlobalGenerator), of(ShardedRecDataset)
raises, crashes, ragged = of(sources.Raises), of(sources.Crashes), of(sources.Ragged)
shared_file, own_generator = of(sources.SharedFile), of(sources.OwnGenerator)
held_lock, one_buffer, rec = of(sources.HeldLock), of(sources.OneBuffer), of(RecDataset)
init_fails, steady = of(sources.Rows, worker_init_fn=failing_init), of(sources.Steady)
