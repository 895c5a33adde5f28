"""A model's files, in a folder or on the Hub. Only those that are asked for are downloaded."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from wds_load.errors import DatasetError
from wds_load.format.typed_json import parse_json
from wds_load.layout.images.rule import Configs


@dataclass(frozen=True)
class Checkpoint:
    location: str

    @property
    def is_local(self) -> bool:
        return Path(self.location).is_dir()

    @property
    def name(self) -> str:
        """What a dataset may record: never a path of this machine."""
        return Path(self.location).resolve().name if self.is_local else self.location

    def find(self, name: str) -> Path | None:
        if self.is_local:
            path = Path(self.location, name)
            return path if path.is_file() else None
        if self.location.startswith(("/", ".", "~")) or self.location.count("/") > 1:
            raise DatasetError(f"the model {self.location} is not a folder, nor a name on the Hub")
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.location, name))
        except Exception as error:  # its HTTP library, and so its errors, differ by version
            if not isinstance(error, errors.LocalEntryNotFoundError):
                absent = isinstance(error, errors.EntryNotFoundError)
            else:
                # A mirror answers 404 without the header by which the Hub says what is missing.
                response = getattr(error.__cause__, "response", None)
                absent = getattr(response, "status_code", 0) == 404 or self._cache_lacks(name)
            if absent:
                return None
            raise DatasetError(
                f"{self.location} is not a folder, and the Hub did not give its {name} "
                f"({type(error).__name__}): check the name, the network and `hf auth login`"
            ) from None

    @cached_property
    def configs(self) -> Configs:
        """The settings of the model and its processor, wherever each version has saved them."""
        processor = self.json("processor_config.json") or {}
        image = processor.get("image_processor") or self.json("preprocessor_config.json") or {}
        video = processor.get("video_processor") or (
            image and self.json("video_preprocessor_config.json")
        )
        return {
            "model": self.json("config.json") or {},
            "tokenizer": self.json("tokenizer_config.json") or {},
            "processor": processor,
            "image": image,
            "video": video or {},
        }

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        content = path and parse_json(path.read_bytes(), f"{self.location}/{name}")
        if content is None or isinstance(content, dict):
            return content
        raise DatasetError(f"{self.location}/{name} is not a JSON object")

    def weight_files(
        self, folder: str = "", prefixes: tuple[str, ...] = ("",), stem: str = "model"
    ) -> list[Path]:
        """The safetensors files that hold the weights whose names start with those prefixes."""
        index = self.json(f"{folder}{stem}.safetensors.index.json")
        names = [f"{stem}.safetensors"]
        if index:
            names = sorted(
                {f for key, f in index["weight_map"].items() if key.startswith(prefixes)}
            )
        paths = {name: self.find(folder + name) for name in names}
        if missing := [name for name, path in paths.items() if path is None]:
            raise DatasetError(f"{self.location} has no {folder}{missing[0]}")
        return [path for path in paths.values() if path]

    def _cache_lacks(self, name: str) -> bool:
        """Whether a file counts as absent though the Hub could not be asked.

        The cache knows of some that they are. Under `HF_HUB_OFFLINE`, a cached model is whatever
        the cache has of it, as it is for transformers.
        """
        from huggingface_hub import constants, try_to_load_from_cache

        if try_to_load_from_cache(self.location, name) is not None:
            return True
        usual = ("config.json", "tokenizer_config.json")
        cached = (isinstance(try_to_load_from_cache(self.location, file), str) for file in usual)
        return bool(constants.HF_HUB_OFFLINE) and any(cached)


def hash_files(paths: Iterable[Path], start: bytes = b"") -> str:
    digest = hashlib.sha256(start)
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()
