"""An image classifier with timm's loaders. --fault plants a lambda in one split's transform."""

import argparse

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2


def run_epoch(model, loader, optimizer=None):
    for images, labels in loader:
        with torch.set_grad_enabled(optimizer is not None):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        if optimizer:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            open("trained", "w").close()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data")
    parser.add_argument("--fault", choices=["train", "val"])
    args = parser.parse_args()
    model = timm.create_model("resnet10t", num_classes=2)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3)
    dataset_train, dataset_eval = create_dataset("", args.data), create_dataset("", args.data)
    common = {"input_size": (3, 32, 32), "batch_size": 4, "num_workers": 2, "pin_memory": True}
    common["device"] = torch.device("cpu")
    loader_train = create_loader(dataset_train, is_training=True, auto_augment="rand-m9", **common)
    loader_eval = create_loader(dataset_eval, **common)
    if args.fault:
        dataset = dataset_train if args.fault == "train" else dataset_eval
        dataset.transform.transforms.insert(0, lambda image: image)
    for _ in range(2):
        run_epoch(model, loader_train, optimizer)
        run_epoch(model, loader_eval)


if __name__ == "__main__":
    main()
