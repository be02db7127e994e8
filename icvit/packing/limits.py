"""What icvit refuses to read. Each limit is checked from a header or a file size, before anything is decoded."""

CHANNELS = 1000
CLASSES = 1000  # in label rasters; this one shows only in their pixels
IMAGE_PIXELS = 2**36  # height x width
DECODED_BYTES = 2**30  # of a sample, and of any part of a file that can only be decoded whole
SAMPLES = 20_000_000  # in one command
TABLE_BYTES = 2**30
