"""A toy detector with albumentations, and its model in a global.

--fault train leaves the augmentation unseeded. --fault val adds a CLAHE object to validation.
"""

import argparse
from pathlib import Path

import albumentations as A
import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

model = torch.nn.Sequential(torch.nn.LazyConv2d(4, 3), torch.nn.AdaptiveAvgPool2d(1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


class Scenes(Dataset):
    def __init__(self, root, steps, equalize=False):
        self.files = sorted(Path(root).rglob("*.png"))
        self.transform = A.Compose(steps, bbox_params=A.BboxParams("yolo", label_fields=["kinds"]))
        self.equalizer = cv2.createCLAHE() if equalize else None

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        boxes = [(0.3, 0.4, 0.2, 0.2)] * (index % 3)  # Some scenes are empty.
        image = cv2.imread(str(self.files[index]))
        out = self.transform(image=image, bboxes=boxes, kinds=[0] * len(boxes))
        target = {
            "boxes": torch.tensor(np.array(out["bboxes"])).reshape(-1, 4),
            "masks": torch.zeros(len(boxes), 32, 32),
        }
        return torch.from_numpy(out["image"].copy()).permute(2, 0, 1) / 255, target


def collate(samples):
    images, targets = zip(*samples, strict=True)
    return torch.stack(images), targets


def seed_worker(worker_id):
    info = get_worker_info()
    if not info.dataset.unseeded:
        info.dataset.transform.set_random_seed(info.seed % 2**32)
    # END


def create_loader(dataset, shuffle, unseeded=False):
    dataset.unseeded = unseeded
    return DataLoader(
        dataset, 4, shuffle, num_workers=2, collate_fn=collate, worker_init_fn=seed_worker
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data")
    parser.add_argument("--fault", choices=["train", "val"])
    args = parser.parse_args()
    steps = [A.Resize(32, 32), A.Blur(p=0.1), A.ToGray(p=0.1), A.HorizontalFlip()]
    train_loader = create_loader(Scenes(args.data, steps), True, args.fault == "train")
    val_loader = create_loader(Scenes(args.data, [A.Resize(32, 32)], args.fault == "val"), False)
    for images, _ in train_loader:
        model(images).sum().backward()
        optimizer.step()
        open("trained", "w").close()
    for images, _ in val_loader:
        model(images)
