"""Networks built on jbn's norm: NNX, channels last, with torchvision's paths."""

from jbn.models._resnet import ResNet, resnet18, resnet50

__all__ = ["ResNet", "resnet18", "resnet50"]
