import torch
from torch import nn
from torch.nn import functional


class Computes(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def cnn(width=16):
    first = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)
    return nn.Sequential(*first, nn.Conv2d(width, width, 3), nn.ReLU(), *head)


def images(side=12, batches=2):
    return [(torch.randn(8, 3, side, side), torch.randint(4, (8,))) for _ in range(batches)]


def unet():
    def run(net, x):
        skip = net.down(x).relu()
        up = net.up(net.middle(functional.max_pool2d(skip, 2)).relu())
        if up.shape[-2:] != skip.shape[-2:]:
            up = functional.interpolate(up, skip.shape[-2:])
        return net.head(torch.cat([up, skip], 1))

    down, middle = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
    up, head = nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(16, 4, 1)
    return Computes(run, down=down, middle=middle, up=up, head=head)
