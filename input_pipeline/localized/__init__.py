"""Localized compression: each m x m block of pixels becomes n x n values."""
