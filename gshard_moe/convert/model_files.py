"""The files of a public model, in a folder or on the Hugging Face Hub."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.constants

from gshard_moe.data.tokenizers.tokenizer_files import json_object
from gshard_moe.errors import UserError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelFiles:
    """A public model's files. From the Hub, each is downloaded into its cache on first use."""

    def __init__(self, name: str) -> None:
        self.name, self.revision = name, None
        self._folder = Path(name).expanduser()
        is_on_hub = not self._folder.exists() and _HUB_NAME.fullmatch(name)
        if is_on_hub and huggingface_hub.constants.HF_HUB_OFFLINE:
            with _explaining(f"{name} is no folder, and is not in the Hub's cache"):
                self._folder = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
        if self._folder.is_dir():
            self.name = str(self._folder.absolute())
            self._names = {path.name for path in self._folder.iterdir() if path.is_file()}
            return
        if not is_on_hub:
            raise UserError(f"{name} is no folder. Give the one with config.json, or a Hub name.")
        with _explaining(f"{name} is no folder, and the Hub gives no such model"):
            info = huggingface_hub.model_info(name)
        self.revision = info.sha  # so that all files are of one version
        self._names = {file.rfilename for file in info.siblings or ()}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def path(self, name: str) -> Path:
        if name not in self:
            raise UserError(f"{self.name} lacks the file {name}.")
        if self.revision is None:
            return self._folder / name
        with _explaining(f"Could not download {name} of {self.name}"):
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))

    def json(self, name: str) -> dict[str, Any]:
        return json_object(self.path(name).read_bytes(), name)


@contextlib.contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client and the one for HTTP raise their own kinds
        reason = str(error).strip().partition("\n")[0].removesuffix(".")
        raise UserError(f"{failure}: {reason}. Check the name and the connection.") from None
