import sys
import threading

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Data(lightning.LightningDataModule):
    def __init__(self, guard):
        super().__init__()
        self.guard = guard

    def setup(self, stage):
        self.train = TensorDataset(torch.arange(128.0).reshape(32, 4))
        self.train.guard = self.guard

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=4, shuffle=True)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch[0]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    lightning.seed_everything(0, workers=True)
    data = Data(threading.Lock() if "--faulty" in sys.argv else None)
    lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False).fit(Model(), data)
