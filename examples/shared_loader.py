"""One loader feeds several trainers, so a sweep decodes each image once.

python examples/shared_loader.py --trainers 4
"""

import argparse
import multiprocessing

import torch
from tensorpier.torch import DataLoader, SharedLoader


class Images(torch.utils.data.Dataset):
    """Stands in for decoding. Every pixel of an image is its label."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((3, 224, 224), float(index)), index


def train(number: int, epochs: int) -> None:
    with SharedLoader("images") as loader:
        for epoch in range(epochs):
            seen = set()
            for images, labels in loader:
                assert torch.equal(images[:, -1, -1, -1], labels.float())
                seen.update(labels.tolist())
            print(f"trainer {number} saw {len(seen)} images in epoch {epoch}\n", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"trainers": 2, "workers": 8, "epochs": 2, "images": 2048, "batch-size": 128}
    for option, default in defaults.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    options = parser.parse_args()

    # They could as well be programs of their own, started before the loader or after it.
    for number in range(options.trainers):
        multiprocessing.Process(target=train, args=(number, options.epochs)).start()

    dataset = Images(options.images)
    loader = DataLoader(dataset, options.batch_size, shuffle=True, num_workers=options.workers)
    loader.serve("images", options.trainers, options.epochs)


if __name__ == "__main__":
    main()
