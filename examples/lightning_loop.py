"""Train a ResNet-18 with PyTorch Lightning, on batches from fastimagenet's Loader.

    python examples/lightning_loop.py DATA RUN --epochs 10

The same command resumes the run, with the images that an unbroken run would have had next.
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
import torchvision
from lightning.pytorch.callbacks import ModelCheckpoint

import fastimagenet as fi


class Classifier(lightning.LightningModule):
    def __init__(self, data: str, size: int, batch: int) -> None:
        super().__init__()
        self.data, self.size, self.batch = data, size, batch
        self.network = torchvision.models.resnet18(num_classes=len(fi.Loader(data, size=size).classes))

    # Lightning calls these once its processes have joined, so that each Loader knows its rank and device.
    def train_dataloader(self) -> fi.Loader:
        return fi.Loader(self.data, "train", self.size, batch=self.batch, device=self.device)

    def val_dataloader(self) -> fi.Loader:
        return fi.Loader(self.data, "val", self.size, batch=self.batch, device=self.device)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        images, labels = batch
        right = self.network(images).argmax(1) == labels
        self.log("top1", 100 * right.float().mean(), batch_size=len(labels), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main(words: list[str] | None = None) -> lightning.Trainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("run")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--batch", type=int, default=256)
    arguments = parser.parse_args(words)

    lightning.seed_everything(0)
    saver = ModelCheckpoint(arguments.run, filename="last", enable_version_counter=False)
    trainer = lightning.Trainer(max_epochs=arguments.epochs, callbacks=[saver], logger=False)
    trainer.fit(Classifier(arguments.data, arguments.size, arguments.batch), ckpt_path="last")
    return trainer


if __name__ == "__main__":
    main()
