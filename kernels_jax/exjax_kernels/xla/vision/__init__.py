"""The ops of torchvision."""
