"""Eight Gaussian clusters on a circle, and a GAN for them."""

import torch
from torch import nn
from torch.nn.functional import softplus

ANGLES = torch.arange(8) * torch.pi / 4
CENTRES = torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1) * 2
SPREAD = 0.1
NOISE = 8


class Ring(torch.utils.data.Dataset):
    def __init__(self, size):
        self.points = CENTRES[torch.randint(8, (size,))] + SPREAD * torch.randn(size, 2)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index]


def mlp(inputs, width, outputs):
    hidden = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gan(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.generator = mlp(NOISE, width, 2)
        self.critic = mlp(2, width, 1)

    def imitate(self, real):
        return self.generator(torch.randn(len(real), NOISE, device=real.device))


def critic_step(gan, real):
    fake = gan.imitate(real).detach()
    return softplus(-gan.critic(real)).mean() + softplus(gan.critic(fake)).mean()


def generator_step(gan, real):
    return softplus(-gan.critic(gan.imitate(real))).mean()


def judge(gan, real):
    """The share of points within three deviations of a centre, and the clusters that have any."""
    distance, cluster = torch.cdist(gan.imitate(real), CENTRES.to(real.device)).min(dim=1)
    is_near = distance < 3 * SPREAD
    return {"on_target": is_near.float().mean(), "clusters": len(cluster[is_near].unique())}
