"""An image classifier with Lightning. --fault plants a lambda in one split's transform."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder


class Photos(lightning.LightningDataModule):
    def __init__(self, root, fault=None):
        super().__init__()
        self.root, self.fault = root, fault

    def split(self, name, *steps):
        planted = [lambda image: image * 2] if self.fault == name else []
        return ImageFolder(self.root, transforms.Compose([*steps, transforms.ToTensor(), *planted]))

    def setup(self, stage):
        self.train_set = self.split("train", transforms.RandomResizedCrop(16))
        self.val_set = self.split("val", transforms.Resize(16))

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=4, shuffle=True, num_workers=2)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=4, num_workers=2)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 2))

    def training_step(self, batch):
        open("trained", "w").close()
        return self.validation_step(batch)

    def validation_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data")
    parser.add_argument("--fault", choices=["train", "val"])
    parser.add_argument("--sanity-steps", type=int, default=2)
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()
    lightning.seed_everything(0, workers=True)
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        devices=args.devices,
        logger=False,
        num_sanity_val_steps=args.sanity_steps,
    )
    trainer.fit(model := Classifier(), Photos(args.data, args.fault))
    torch.save(model.state_dict(), "weights.pt")
