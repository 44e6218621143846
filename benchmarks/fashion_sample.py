"""Remake the image recipe's bundled sample from Debian's package `dataset-fashion-mnist`.

    python benchmarks/fashion_sample.py [FOLDER_OF_IDX_FILES]

It takes the first 300 training images and the first 100 test images of each class.
"""

import gzip
import io
import sys
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
from PIL import Image

CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]


def as_png(pixels: np.ndarray) -> dict[str, bytes | None]:
    stream = io.BytesIO()
    # Uncompressed, since Parquet does better on the whole column than PNG on one small image.
    Image.fromarray(pixels).save(stream, "PNG", compress_level=0)
    return {"bytes": stream.getvalue(), "path": None}


def main(source: Path) -> None:
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=CLASSES))
    for split, prefix, each in (("train", "train", 300), ("val", "t10k", 100)):
        pixels = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
        digits = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
        images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)
        labels = np.frombuffer(digits, np.uint8, offset=8)
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == c)[:each] for c in range(10)]))
        columns = {"image": [as_png(images[i]) for i in chosen], "label": labels[chosen].tolist()}
        table = datasets.Dataset.from_dict(columns, features=features).data.table
        file = Path(__file__).parent.parent / f"recipes/images/sample/{split}.parquet"
        pyarrow.parquet.write_table(
            table, file, compression="brotli", compression_level=11, use_dictionary=False
        )
        print(f"{file}: {len(table)} images, {file.stat().st_size:,} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"))
