"""A small CNN under Lightning, on slow storage. It prints its samples a second."""

import argparse
import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

BATCH = 8


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.008)
        return torch.rand(3, 48, 48), index % 2


class Classifier(lightning.LightningModule):
    def __init__(self, args):
        super().__init__()
        self.args, self.started_at = args, []
        convolutions = [nn.Conv2d(3, 48, 3), nn.ReLU(), nn.Conv2d(48, 48, 3), nn.ReLU()]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 2)]
        self.layers = nn.Sequential(*convolutions, *head)

    def train_dataloader(self):
        workers, prefetch_factor = self.args.workers, self.args.prefetch_factor
        return DataLoader(Images(), BATCH, num_workers=workers, prefetch_factor=prefetch_factor)

    def val_dataloader(self):
        return DataLoader(torch.utils.data.Subset(Images(), range(2 * BATCH)), BATCH)

    def training_step(self, batch):
        self.started_at.append(time.perf_counter())
        return self.validation_step(batch)

    def validation_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--prefetch-factor", type=int)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    torch.set_num_threads(1)
    trainer = lightning.Trainer(
        max_steps=args.steps, accelerator="cpu", logger=False, enable_checkpointing=False
    )
    trainer.fit(model := Classifier(args))
    times = model.started_at[10:]
    print(f"\n{(len(times) - 1) * BATCH / (times[-1] - times[0])}")
