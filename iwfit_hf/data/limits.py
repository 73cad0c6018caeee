"""Limits far above real use, past which a file is refused before it can exhaust the machine."""

TEXT_CHARACTERS = 1_000_000
LINE_CHARACTERS = 16_000_000
JSON_DEPTH = 100
COLUMNS = 2_000
CLASSES = 10_000
WORKBOOK_BYTES = 4 * 2**30  # unpacked
GZIP_RATIO = 200  # applies once 256 MiB are unpacked; text packs about threefold
