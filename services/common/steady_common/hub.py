"""A model on the Hugging Face hub."""

from pathlib import Path

import huggingface_hub

from steady_common.model_files import ModelFiles


class HubFiles(ModelFiles):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        info = huggingface_hub.model_info(name, revision=revision, files_metadata=True)
        self._commit = info.sha
        self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def sizes(self) -> dict[str, int]:
        return {name: size for name, size in self._sizes.items() if "/" not in name}

    def find(self, file_name: str) -> Path | None:
        if file_name not in self._sizes:
            return None
        return Path(huggingface_hub.hf_hub_download(self.name, file_name, revision=self._commit))
