"""A model's folder as transformers keeps it: `config.json`, the weights and the tokenizer."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from outcore.base.errors import FormatError, InvalidArgumentError, MissingFileError
from outcore.storage.files.location import PARTIAL_SUFFIX, Location
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.weights import safetensors
from outcore.storage.formats.weights.safetensors_writing import ModelTiles, ModelWriter, PartsLayout
from outcore.storage.formats.writers import Destination
from outcore.storage.tiles.layout import Layout, Tiles

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_OTHER_WEIGHTS = (
    *(".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot"),
    *(".gguf", ".onnx", ".onnx_data", ".tflite", PARTIAL_SUFFIX),
)
# The first holds a tokenizer's templates, and the others the modules of sentence-transformers.
_SUBFOLDER = re.compile(r"additional_chat_templates|\d+_\w+")
# Libraries load files of these names unasked: a whole model, a shard, or a variant such as fp16.
_LOADED_NAME = re.compile(
    r"(adapter_|diffusion_pytorch_)?model(\.\w+)?(-\d+-of-\d+)?\.safetensors", re.IGNORECASE
)


class ModelFolder(NamedTuple):
    """What a quantized model needs of the original's folder."""

    config: dict[str, Any]
    weights: Location
    companions: dict[str, OpenedFile]  # These are copied, to their paths below the folder.


def read_folder(folder: Location) -> ModelFolder:
    """Read the configuration, and find the other files."""
    names = folder.children()
    if CONFIG not in names:
        raise MissingFileError(
            f"quantize: {folder} has no {CONFIG}; give a folder that transformers loads, or one "
            "safetensors file"
        )
    if "adapter_config.json" in names:
        raise InvalidArgumentError(
            f"quantize: {folder} holds an adapter, which would be left out; merge it into the "
            "model first, or remove adapter_config.json"
        )
    config = _read_config(folder)
    named = config.pop("transformers_weights", None)
    candidates = [named] if named else [WEIGHTS, f"{WEIGHTS}.index.json"]
    if not (found := [name for name in candidates if name in names]):
        raise MissingFileError(
            f"quantize: {folder} has no {' or '.join(map(str, candidates))}; download it, or "
            "write it with save_pretrained"
        )
    paths = [n for n in names if n != CONFIG and not n.lower().endswith(_OTHER_WEIGHTS)]
    paths += [
        f"{n}/{inner}"
        for n in filter(_SUBFOLDER.fullmatch, names)
        for inner in (folder / n).files()
    ]
    companions = {
        path: OpenedFile.record(folder / path)
        for path in sorted(paths)
        if not path.startswith(".") and _is_file(folder / path)
    }
    return ModelFolder(config, folder / found[0], companions)


def _is_file(location: Location) -> bool:
    return not (location.is_folder() or location.is_special())


def _read_config(folder: Location) -> dict[str, Any]:
    return safetensors.parse_object((folder / CONFIG).read_bytes(), str(folder / CONFIG))


def is_loaded_as_weights(file: Location) -> bool:
    """Whether a library would take this file for a model's weights without being told to."""
    if _LOADED_NAME.fullmatch(file.name):
        return True
    # An index may name any file in a model's folder, and some servers load all that they find.
    with suppress(OSError, FormatError):
        return bool({"model_type", "architectures", "_class_name"} & set(_read_config(file.parent)))
    return False


@dataclass(frozen=True)
class FolderWriter(ModelWriter):
    """Writes the weights as one file, in a folder with `config` and copies of the `companions`."""

    config: Mapping[str, Any]
    companions: Mapping[str, OpenedFile]

    def find_obstacle(self, folder: Location) -> str | None:
        """Say why what is at `folder` may not be replaced, if that would lose more than a model."""
        if not folder.is_folder():
            return "is a file, and the output is a folder; use another path"
        lost = [
            path
            for path in sorted(folder.files())
            if path not in (CONFIG, *self.companions)
            and ("/" in path or not path.endswith(safetensors.SUFFIXES))
        ]
        if lost:
            return (
                f"also holds {', '.join(lost[:3])}, which replacing the folder would lose; use "
                "another path"
            )
        return None

    def place(self, to: Destination, folder: Location, layout: Layout, stamp: str) -> Tiles:
        assert isinstance(layout, PartsLayout)
        # The markers stay outside the folder that is published.
        return ModelTiles(folder, layout, self, folder.with_suffix("-model") / WEIGHTS)

    def finish(
        self, to: Destination, tiles: Any, notes: Mapping[str, Any], memory: int
    ) -> Location:
        folder = super().finish(to, tiles, notes, memory).parent
        for path, file in self.companions.items():
            (copy := folder / path).parent.make_folder()
            with file.watch(), file.location.open() as source, open(copy.path, "wb") as target:
                shutil.copyfileobj(source, target)
        with open(f"{folder.path}/{CONFIG}", "w", encoding="utf-8") as text:
            print(json.dumps(self.config, indent=2), file=text)
        return folder
