"""MindSpore pipelines, healthy and faulty."""

import cv2
import lmdb
import mindspore.dataset as ds
import numpy as np

from fixtures.scratch import scratch_file
from integration.frameworks import sources


def pipeline(source, **settings):
    return ds.GeneratorDataset(source, ["value", "index"], num_parallel_workers=2, **settings)


def of(source, method="fork", seed=None, **settings):
    def build():
        ds.config.set_multiprocessing_start_method(method)
        if seed is not None:
            ds.config.set_seed(seed)
        return pipeline(source(), **settings).batch(4)

    return build


def mapped(function, **settings):
    def build():
        rows = pipeline(sources.Rows(), shuffle=False)
        return rows.map(function, "value", num_parallel_workers=2, **settings).batch(4)

    return build


class Unsharded:
    def __iter__(self):
        return map(sources.Rows().__getitem__, range(sources.ROWS))


def inverse(value):
    return np.full(4, 1 / (int(value[0]) - sources.BAD), np.float32)


def noise(value):
    return np.random.rand(4).astype(np.float32)


class TextLines:
    """In MindOCR's style: images and labels in an LMDB, and OpenCV transforms over a dict."""

    def __init__(self, count=200):
        self.count, path = count, str(scratch_file("lines"))
        with lmdb.open(path, map_size=1 << 28) as store, store.begin(write=True) as writer:
            for number in range(count):
                image = cv2.putText(
                    np.zeros((64, 400, 3), np.uint8), str(number), (9, 50), 0, 2, (255,) * 3
                )
                writer.put(b"image-%09d" % number, cv2.imencode(".jpg", image)[1].tobytes())
        self.reader = lmdb.open(path, readonly=True, lock=False).begin()
        self.transforms = [
            lambda data: data | {"image": cv2.imdecode(np.frombuffer(data["image"], np.uint8), 1)},
            lambda data: data | {"image": cv2.resize(data["image"], (100, 32)).astype(np.float32)},
        ]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        data = {"image": self.reader.get(b"image-%09d" % index)}
        for transform in self.transforms:
            data = transform(data)
        return data["image"].transpose(2, 0, 1), np.array(index)


rows, stream, one_buffer = of(sources.Rows), of(Unsharded), of(sources.OneBuffer)
with_lambda, seeded = of(sources.WithLambda, "spawn"), of(sources.GlobalGenerator, seed=3)
shard, threaded_noise = of(sources.Raises, num_shards=2, shard_id=0, shuffle=False), mapped(noise)
raises, crashes = of(sources.Raises), of(sources.Crashes)
ragged, shared_file = of(sources.Ragged, shuffle=False), of(sources.SharedFile)
own_generator, unseeded = of(sources.OwnGenerator), of(sources.GlobalGenerator)
held_lock, with_generator = of(sources.HeldLock), of(sources.WithGenerator, "spawn")
map_raises, map_noise = mapped(inverse), mapped(noise, python_multiprocessing=True)
ocr, steady = of(TextLines), of(sources.Steady)
