"""Learn features without labels, by telling which two crops in a batch come from the same image (SimCLR).

    python examples/two_views.py DATA --epochs 10

The labels only judge the result: each validation image is given the class of its nearest training image.
"""

import argparse

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import fastimagenet as fi

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def contrastive_loss(first: torch.Tensor, second: torch.Tensor, temperature: float = 0.2) -> torch.Tensor:
    features = F.normalize(torch.cat([first, second]))
    similarities = (features @ features.T / temperature).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(features), device=features.device).roll(len(first))
    return F.cross_entropy(similarities, partners)


@torch.no_grad()
def nearest_neighbour_top1(encoder: nn.Module, data: str, size: int) -> float:
    def encode(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        loader = fi.Loader(data, split, size, device=DEVICE, augment=False, shuffle=False)
        return torch.cat([F.normalize(encoder(images)) for images, _ in loader]), loader.dataset.targets.to(DEVICE)

    encoder.eval()
    (known, known_labels), (queries, labels) = encode("train"), encode("val")
    nearest = torch.cat([(part @ known.T).argmax(1) for part in queries.split(256)])
    return 100 * (known_labels[nearest] == labels).float().mean().item()


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--batch", type=int, default=256)
    arguments = parser.parse_args(words)

    torch.manual_seed(0)
    encoder = torchvision.models.resnet18()
    head = nn.Sequential(nn.Linear(encoder.fc.in_features, 512), nn.ReLU(), nn.Linear(512, 128))
    encoder.fc = nn.Identity()
    network = nn.Sequential(encoder, head).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3)

    options = {"views": 2, "min_scale": 0.2, "color_jitter": 0.4, "drop_last": True}
    loader = fi.Loader(arguments.data, size=arguments.size, batch=arguments.batch, device=DEVICE, **options)
    for epoch in range(arguments.epochs):
        total = torch.zeros((), device=DEVICE)
        for (first, second), _ in loader:
            loss = contrastive_loss(network(first), network(second))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"epoch {epoch}: loss {total.item() / len(loader):.3f}")
    print(f"nearest-neighbour top-1: {nearest_neighbour_top1(encoder, arguments.data, arguments.size):.1f}%")


if __name__ == "__main__":
    main()
