"""The well-known convolutional networks, as PyTorch modules."""

from torch import Tensor, nn


def mnist_cnn() -> nn.Module:
    """The layers of Keras's example "Simple MNIST convnet"."""
    return nn.Sequential(*_pooled(1, 32), *_pooled(32, 64), nn.Flatten(), nn.Dropout(0.5), nn.Linear(1600, 10))


def cifar10_cnn() -> nn.Module:
    """The layers of TensorFlow's tutorial "Convolutional Neural Network"."""
    features = [*_pooled(3, 32), *_pooled(32, 64), nn.Conv2d(64, 64, 3), nn.ReLU()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10))


def resnet18() -> nn.Module:
    return _resnet((2, 2, 2, 2), is_bottleneck=False)


def resnet50() -> nn.Module:
    return _resnet((3, 4, 6, 3), is_bottleneck=True)


def _pooled(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)]


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.relu = relu = nn.ReLU(inplace=True)
        if width == outputs:
            layers = [*_normed(inputs, width, 3, stride), relu, *_normed(width, outputs, 3)]
        else:
            layers = [*_normed(inputs, width, 1), relu, *_normed(width, width, 3, stride), relu]
            layers += _normed(width, outputs, 1)
        self.body = nn.Sequential(*layers)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Sequential(*_normed(inputs, outputs, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.body(x).add_(self.shortcut(x)))


def _resnet(depths: tuple[int, ...], is_bottleneck: bool) -> nn.Module:
    """For ImageNet, with the layers of torchvision's."""
    layers, channels = [*_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for place in range(depth):
            outputs = 4 * width if is_bottleneck else width
            layers.append(ResidualBlock(channels, width, outputs, 2 if stage and not place else 1))
            channels = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
