"""Pretrained RGB networks, and the DCT networks that are made from them."""
