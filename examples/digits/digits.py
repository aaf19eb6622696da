"""The UCI optical digits that scikit-learn ships: 1,797 images of 8 by 8 pixels."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional


class Digits(torch.utils.data.Dataset):
    """Every fifth image is held out."""

    def __init__(self, split):
        digits = load_digits()
        chosen = (torch.arange(len(digits.target)) % 5 == 0) == (split == "val")
        self.images = torch.tensor(digits.images, dtype=torch.float32)[chosen, None] / 16
        self.labels = torch.tensor(digits.target)[chosen]
        self.augment = split == "train"

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if self.augment and torch.rand(()) < 0.5:
            top, left = torch.randint(3, (2,)).tolist()
            image = functional.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
        return image, self.labels[index]


def cnn(width):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *block(1, width),
        *block(width, 2 * width),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(2 * width * 16, 10),
    )
