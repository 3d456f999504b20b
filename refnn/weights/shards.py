"""Find the files of a checkpoint: one file, or shards and the index that lists them."""

import json
from pathlib import Path

from refnn.weights.files import FilePath, read_names


def tensor_files(source: FilePath) -> dict[str, Path]:
    """The file of each tensor, for a safetensors file, an index, or a folder with either."""
    path = _in_folder(Path(source)) if Path(source).is_dir() else Path(source)
    if path.suffix != ".json":
        return dict.fromkeys(read_names(path), path)
    try:
        files = json.loads(path.read_bytes())["weight_map"]
        if all(Path(shard).name == shard for shard in files.values()):
            return {name: path.with_name(shard) for name, shard in files.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise ValueError(
        f"{path} is no index of shards; expected JSON whose weight_map gives each tensor the name "
        "of a file beside it"
    )


def _in_folder(folder: Path) -> Path:
    found = [*folder.glob("*.safetensors.index.json")] or [*folder.glob("*.safetensors")]
    if len(found) != 1:
        raise ValueError(
            f"{folder} is a folder with {len(found)} checkpoints; expected one safetensors file or "
            "one *.safetensors.index.json in it, or the path of one"
        )
    return found[0]
