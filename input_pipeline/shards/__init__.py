"""Prepared data: images resized or compressed once, in ArrayRecord files."""
