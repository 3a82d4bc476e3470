"""The one directory from which callers may have the gateway read adapters and weights."""

import contextlib
import fnmatch
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from moiety.errors import Error
from moiety.gateway.errors import ApiError

# What a push reads from a folder. It only looks at the names of pickled files, to say why it cannot read them.
_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json", "adapter_config.json", "*model*.bin")


class LoadRoot:
    def __init__(self, directory: Path) -> None:
        self._root = Path(os.path.realpath(directory))

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[Path]:
        """A private folder that stands for the one at `path`, which is absolute or starts from the root.

        Each file is opened first and then found to be inside the root, and the private folder links to those open
        files. So a symbolic link cannot lead outside, even if it is swapped in during the push.
        """
        if "\0" in path:
            raise ApiError("a path cannot hold a null character")
        folder = self._root / path
        with contextlib.ExitStack() as stack:
            private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moiety-load-")))
            try:
                opened = self._open(folder, folder, stack)
                for name in os.listdir(opened):
                    if any(fnmatch.fnmatchcase(name, pattern) for pattern in _FILES):
                        file = self._open(opened / name, folder / name, stack)
                        if not stat.S_ISREG(file.stat().st_mode):  # Reading a pipe would never end.
                            raise ApiError(f"{folder / name} is not a regular file")
                        (private / name).symlink_to(file)
            except OSError as error:
                raise ApiError(f"the gateway cannot read {folder} on its host: {error.strerror}") from None
            try:
                yield private
            except Error as error:
                error.message = error.message.replace(str(private), str(folder))
                raise

    def _open(self, path: Path, shown: Path, stack: contextlib.ExitStack) -> Path:
        """A path that leads to the same file until `stack` is closed, whatever is renamed meanwhile."""
        self._require_inside(os.path.realpath(path), shown)  # Before any error could tell what exists outside.
        descriptor = os.open(path, os.O_PATH)
        stack.callback(os.close, descriptor)
        opened = Path(f"/proc/self/fd/{descriptor}")
        self._require_inside(os.readlink(opened), shown)
        return opened

    def _require_inside(self, real: str, shown: Path) -> None:
        if not Path(real).is_relative_to(self._root):
            raise ApiError(
                f"{shown} is outside the gateway's --load-root, {self._root}, or links to a place that is", 403
            )
