"""The one table of limits. An input past any of them is refused before a large allocation."""

MAX_PIXELS = 300_000_000  # The largest phone and medium-format sensors have 200 million.
MAX_SIDE = 65_535  # JPEG's own limit, applied to every format.
MAX_SCANS = 100  # Encoders write about ten.
MAX_FILE_BYTES = 2 * 1024**3 - 1
MAX_CROP_SIDE = 16_384
MAX_METADATA_BYTES = 256 * 1024**2  # Of a PNG's text, unpacked.

# Not refusals: threads wait once the large images in work need this many bytes, and no more than
# this many are started.
LARGE_IMAGE_MEMORY = 1024**3
MAX_THREADS = 256
BATCHES_AHEAD_MEMORY = 2 * 1024**3  # For the batches that a loader builds before they are needed.
