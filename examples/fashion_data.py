"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from its IDX files."""

import gzip
import http.client
import math
import struct
import urllib.request
import zlib
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"


def add_arguments(parser):
    parser.add_argument("--data", type=Path, help="the folder of the IDX files, gzipped or not")
    parser.add_argument("--url", default=URL, help="where to download the files that it lacks")
    parser.add_argument("--limit", type=int, help="use only so many images of each split")


def parse_idx(data, rank):
    """The array of unsigned bytes in an IDX file, which may be gzipped."""
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"its gzip data is damaged ({error})") from None
    start = 4 + 4 * rank
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) < start:
        raise ValueError(f"it is no IDX file of bytes with {rank} axes: it starts {data[:12]!r}")
    shape = struct.unpack(f">{rank}I", data[4:start])
    if len(data) - start != math.prod(shape):
        raise ValueError(f"it declares the shape {shape}, but has {len(data) - start} values")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def read(folder, stem, rank, url):
    """One array, from the folder or else downloaded into it."""
    name = f"{stem}-idx{rank}-ubyte"
    spellings = [name, f"{name}.gz", name.replace("-idx", ".idx")]
    for path in filter(Path.is_file, (folder / spelling for spelling in spellings)):
        try:
            return parse_idx(path.read_bytes(), rank)
        except (OSError, ValueError) as error:
            raise SystemExit(f"cannot read {path}: {error}; replace or delete it") from None
    source, partial = f"{url.rstrip('/')}/{name}.gz", folder / f"{name}.part"
    print(f"{folder} has no {name}; downloading {source}", flush=True)
    try:
        with urllib.request.urlopen(source, timeout=30) as response:
            data = response.read()
        array = parse_idx(data, rank)  # only a whole file is kept
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(folder / f"{name}.gz")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SystemExit(
            f"cannot download {source}: {error}; give --data a folder with the files, or "
            "install Debian's dataset-fashion-mnist"
        ) from None
    return array


def load(args):
    """The training and test sets: standardized images [n, 1, 28, 28], and labels [n]."""
    cache = Path.home() / ".cache" / "ruda-examples" / "fashion-mnist"
    folder = args.data or (DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else cache)
    folder, splits = folder.expanduser(), []
    for split in ("train", "t10k"):
        images = read(folder, f"{split}-images", 3, args.url)
        labels = read(folder, f"{split}-labels", 1, args.url)
        if images.shape != (len(labels), 28, 28):
            raise SystemExit(f"{folder}: {len(labels)} {split} labels for images {images.shape}")
        pixels = images[: args.limit, None].astype(np.float32) / 255
        splits.append(((pixels - 0.286) / 0.353, labels[: args.limit]))
    return splits
