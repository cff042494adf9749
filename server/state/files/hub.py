"""Models as Hugging Face's libraries store them: in a folder, and often in shards that an index lists.

In the hub's cache, a model's folder has `refs/main`, which names one of its `snapshots`, whose files are links into
`blobs`. So a shard is looked for beside the index's link, and not beside the blob that the link leads to.
"""

import errno
import json
import os
import re
from typing import NamedTuple

from teletensor.common.errors import InvalidArgumentError, ResourceExhaustedError
from teletensor.server.state.files.data_dir import DataDir

MAX_INDEX_BYTES = 32 << 20
_WEIGHTS, _INDEX = ".safetensors", ".safetensors.index.json"
# What transformers, diffusers and peft would read, in their order of preference.
_USUAL = [stem + end for stem in ("model", "diffusion_pytorch_model", "adapter_model") for end in (_WEIGHTS, _INDEX)]
_SHARD = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Index(NamedTuple):
    """`shards` has the file of each tensor, relative to the index's folder."""

    shards: dict[str, str]
    metadata: dict[str, str]


def find_weights(data_dir: DataDir, path: str) -> str:
    """The file or index that holds the model in the folder `path`. Any other path is returned as it is."""
    names = data_dir.names_in(path)
    if names is None:
        return path
    if "snapshots" in names and ("refs" in names or "blobs" in names):
        path = _snapshot(data_dir, path)
        names = data_dir.names_in(path) or []
    weights = [name for name in names if name.endswith(_WEIGHTS)]
    indexes = [name for name in names if name.endswith(".json") and f"{_WEIGHTS}.index." in name]
    whole = [name for name in weights if not _SHARD.search(name)]
    choices = [name for name in _USUAL if name in names][:1] or indexes + whole
    if len(choices) == 1:
        return os.path.join(path, choices[0])
    if choices:
        raise _still_a_folder(f"with several sets of weights. Give the path of one of {choices!r:.500}")
    if weights:
        raise _still_a_folder(f"with shards such as {weights[0]!r}, but without their *{_INDEX}")
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        raise _still_a_folder(f"with no safetensors file. Convert {pickles[0]!r}, since a pickle could run any code")
    raise _still_a_folder(f"with no safetensors file or index. It has {names!r:.500}")


def read_index(file: int) -> Index:
    if os.fstat(file).st_size > MAX_INDEX_BYTES:
        raise ResourceExhaustedError(f"it is JSON of more than {MAX_INDEX_BYTES >> 20} MiB, the limit for an index")
    try:
        index = json.loads(os.pread(file, os.fstat(file).st_size, 0), object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"its JSON is damaged ({error!s:.300})") from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict):
        raise InvalidArgumentError("it is JSON, but not an index of shards, whose 'weight_map' has each tensor's file")
    for name, shard in shards.items():
        if not (isinstance(shard, str) and shard):
            raise InvalidArgumentError(f"its 'weight_map' has {shard!r:.80} for {name!r:.200}, and not a file's name")
    metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    return Index(shards, {key: it if isinstance(it, str) else json.dumps(it) for key, it in metadata.items()})


def _snapshot(data_dir: DataDir, model: str) -> str:
    snapshots = os.path.join(model, "snapshots")
    revisions = data_dir.names_in(snapshots) or []
    try:
        with open(data_dir.open_to_read(os.path.join(model, "refs", "main")), "rb") as file:
            return os.path.join(snapshots, os.fsdecode(file.read(256).strip()))
    except FileNotFoundError:  # The model was downloaded by a tag or a commit.
        if len(revisions) != 1:
            raise _still_a_folder(f"with no refs/main. Give the path of one of its snapshots: {revisions}") from None
        return os.path.join(snapshots, revisions[0])


def _without_conflicts(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries: dict[str, object] = {}
    for key, value in pairs:
        if entries.setdefault(key, value) is not value and entries[key] != value:
            raise ValueError(f"{key!r:.200} has two values")
    return entries


def _still_a_folder(detail: str) -> OSError:
    return OSError(errno.EISDIR, f"{os.strerror(errno.EISDIR)}, {detail}")
