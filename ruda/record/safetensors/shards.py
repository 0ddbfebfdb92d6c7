"""Sets of safetensors files behind a JSON index."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ruda.record.arrays import StoredArray
from ruda.record.errors import RESTORE, RecorderError, attempting, brief, expect
from ruda.record.files import most_private, open_regular, publish, staging, staging_folder
from ruda.record.safetensors import library
from ruda.record.safetensors.reader import StoredTensor, parse_json, read_header, unchanged

INDEX_SUFFIX = ".index.json"


def read_sharded(folder: Path, index: bytes) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The tensors and the metadata of all the shards of an index."""
    weight_map, index_metadata = _read_index(index)
    tensors: dict[str, StoredTensor] = {}
    metadata: dict[str, Any] = {}
    for shard in dict.fromkeys(weight_map.values()):
        # Each read opens its shard again, since a process may not keep many files open.
        again, action = partial(open_regular, folder / shard), f"read the shard {brief(shard)}"
        with attempting(action), again() as file:
            part, part_metadata = read_header(file, unchanged(file, again, action))
            for name in part:
                if weight_map.get(name) != shard:
                    raise RecorderError(f"the index does not put {brief(name)} there; {RESTORE}")
        tensors |= part
        metadata |= part_metadata
    if missing := [name for name in weight_map if name not in tensors]:
        raise RecorderError(f"the shards lack {brief(missing)}, which the index names; {RESTORE}")
    return tensors, metadata | index_metadata


def _read_index(data: bytes) -> tuple[dict[str, str], dict[str, Any]]:
    """The shard that holds each tensor, and the metadata."""
    index = parse_json(data, "the index")
    if "weight_map" not in index:
        raise RecorderError(
            f"it is JSON with the keys {brief(list(index))}, but an index of shards has a "
            "'weight_map'; give the .safetensors file or the .index.json file"
        )
    weight_map = expect(index["weight_map"], dict, "the weight_map of the index")
    for shard in weight_map.values():
        name = expect(shard, str, "the name of a shard")
        # An index must not reach the other files of the machine.
        if re.search(r"[/\\:]", name) or not name.isprintable():
            raise RecorderError(f"the shard {brief(name)} is not a file beside the index")
    return weight_map, expect(index.get("metadata") or {}, dict, "the metadata of the index")


def write_sharded(
    index: Path, tensors: dict[str, StoredArray], metadata: dict[str, str], max_bytes: int
) -> None:
    """Write shards under names that no earlier save used, and then switch the index to them.

    So the set is replaced as a whole: until the last rename, the old index and shards stand.
    """
    stem = index.name.removesuffix(INDEX_SUFFIX).removesuffix(".safetensors")
    groups = list(_split(tensors, max_bytes))
    names = [f"{stem}-{number + 1:05}-of-{len(groups):05}" for number in range(len(groups))]
    # Ids and ties describe the whole set, so only the index has them.
    shard_metadata = {key: value for key, value in metadata.items() if key != "ruda"}
    total_size = sum(stored.nbytes for stored in tensors.values())
    # The shards have new names, so each takes the permissions of the old set as a whole.
    old = most_private([index, *_shards_of(index)])
    try:
        with staging(index.parent, is_private=old is not None) as token:
            stage = staging_folder(index.parent, token)
            shards = {f"{name}-{token}.safetensors": group for name, group in zip(names, groups)}
            for shard, group in shards.items():
                library.write(group, shard_metadata, stage / shard)
            content = {
                "metadata": {**metadata, "total_size": total_size},
                "weight_map": {name: shard for shard, group in shards.items() for name in group},
            }
            (stage / index.name).write_text(json.dumps(content, indent=2))
            for shard in shards:
                publish(stage / shard, index.parent / shard, old)
            publish(stage / index.name, index, most_private([index]))
    finally:
        with suppress(OSError, RecorderError):
            _remove_unused(index, stem)


def _shards_of(index: Path) -> set[Path]:
    """Those that an index names: none if it is absent or damaged."""
    with suppress(OSError, RecorderError), open_regular(index) as file:
        return {index.parent / name for name in _read_index(file.read())[0].values()}
    return set()


def _split(tensors: dict[str, StoredArray], max_bytes: int) -> Iterator[dict[str, StoredArray]]:
    group: dict[str, StoredArray] = {}
    size = 0
    for name, stored in tensors.items():
        if group and size + stored.nbytes > max_bytes:
            yield group
            group, size = {}, 0
        group[name] = stored
        size += stored.nbytes
    if group:
        yield group


def _remove_unused(index: Path, stem: str) -> None:
    """Remove the shards that ruda wrote for this index and that it no longer names."""
    pattern = re.compile(re.escape(stem) + r"-\d{5,}-of-\d{5,}-([0-9a-f]{12})\.safetensors")
    # Listed before the index is read: a save that has ended can no longer switch it.
    ended = {
        match[0]
        for match in map(pattern.fullmatch, os.listdir(index.parent))
        if match and not staging_folder(index.parent, match[1]).exists()
    }
    # A renamed or copied index, such as "best", keeps its shards alive too.
    for other in index.parent.glob(f"*{INDEX_SUFFIX}"):
        if ended:
            with open_regular(other) as file:
                ended -= set(_read_index(file.read())[0].values())
    for name in ended:
        (index.parent / name).unlink(missing_ok=True)
