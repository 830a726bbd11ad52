"""Fits a DCT front to a pretrained RGB ResNet-50, whose later stages stay as they are."""
