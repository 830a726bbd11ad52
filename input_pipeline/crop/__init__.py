"""From coefficients or pixels to one crop: geometry, both routes, resampling and augmentation."""
