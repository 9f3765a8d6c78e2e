"""Loaders built with real libraries. Each takes `faulty`, which plants one fault."""

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from fixtures.scratch import scratch_file


def picture(number):
    return np.random.default_rng(number).integers(0, 255, (40, 40, 3), np.uint8)


def write_photos(root):
    for number in range(16):
        (folder := root / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(number)).save(folder / f"{number}.png")
    return root


def timm_loader(faulty=False):
    import torch
    from timm.data import create_dataset, create_loader

    root = write_photos(scratch_file("images"))
    dataset = create_dataset("", root=str(root))
    loader = create_loader(
        dataset,
        (3, 32, 32),
        batch_size=4,
        is_training=True,
        auto_augment="rand-m9",
        num_workers=2,
        device=torch.device("cpu"),
    )
    if faulty:
        dataset.transform.transforms.insert(0, lambda image: image)
    return loader


def webdataset_loader(faulty=False):
    import webdataset

    folder = scratch_file("shards").parent
    for shard in range(4):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for number in range(shard * 8, shard * 8 + 8):
                writer.write({"__key__": f"{number:03}", "png": picture(number), "cls": number})
    unsplit = {"workersplitter": None} if faulty else {}
    shards = webdataset.WebDataset(f"{folder}/{{0..3}}.tar", shardshuffle=False, **unsplit)
    return DataLoader(shards.shuffle(8).decode("rgb").to_tuple("png", "cls"), 4, num_workers=2)


class Augmented(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.transform(image=picture(index))["image"].copy()


def seed_albumentations(worker):
    from torch.utils.data import get_worker_info

    info = get_worker_info()
    info.dataset.transform.set_random_seed(info.seed % 2**32)


def albumentations_loader(faulty=False):
    """Each transform has generators of its own, which workers share unless they are seeded."""
    import albumentations as A

    steps = A.Compose([A.Resize(32, 32), A.HorizontalFlip(), A.Blur(p=0.01), A.Normalize()])
    init = None if faulty else seed_albumentations
    return DataLoader(Augmented(steps), 4, num_workers=2, worker_init_fn=init)


def albumentations_validation():
    import albumentations as A

    return Augmented(A.Compose([A.Resize(32, 32), A.Normalize()]))


def data_module(faulty=False):
    from integration.scripts.with_lightning import Photos

    return Photos(write_photos(scratch_file("images")), "train" if faulty else None)
