"""Get the files of wllama, which is llama.cpp in WebAssembly, and check them against their known hashes."""

import hashlib
import io
import logging
import tarfile
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import IO, cast

from sprout_hf.errors import SproutError, as_sprout_error

logger = logging.getLogger(__name__)

VERSION = "3.13.0"
URL = f"https://registry.npmjs.org/@wllama/wllama/-/wllama-{VERSION}.tgz"
SHA256 = {
    "esm/index.min.js": "e7f3745ee508c111c22d178d23c52cc74016dd8cec39e4600d87e28d287d7981",
    "esm/wasm/wllama.wasm": "79ac5be917b71d50571a4f584436a9f6baf6b6e57719d094ed8bd950e9a65780",
    "LICENCE": "5866e3bd7e3cbd3f7c8bea6efd8a1e7fa7cc8de68c30f428aff7c6584a0fb720",
}
_INSTALL = f"`npm install @wllama/wllama@{VERSION}`, and pass --wllama node_modules/@wllama/wllama"


def wllama_files(package: Path | None) -> dict[str, bytes]:
    """Return each file's content by its name, from the folder of an installed `package`, or else downloaded."""
    if package:
        with as_sprout_error(f"{package} does not hold wllama"):
            files = {name: (package / name).read_bytes() for name in SHA256}
    else:
        files = _download()
    for name, content in files.items():
        if hashlib.sha256(content).hexdigest() != SHA256[name]:
            raise SproutError(f"{name} from {package or URL} is not that of wllama {VERSION}; run {_INSTALL}")
    return {Path(name).name: content for name, content in files.items()}


def _download() -> dict[str, bytes]:
    logger.info("Downloading wllama %s, which runs the model in a browser.", VERSION)
    try:
        with urllib.request.urlopen(URL, timeout=60) as response:
            packed = io.BytesIO(response.read())
        with tarfile.open(fileobj=packed) as archive:
            return {name: cast(IO[bytes], archive.extractfile(f"package/{name}")).read() for name in SHA256}
    except (OSError, HTTPException, EOFError, KeyError, tarfile.TarError) as error:
        raise SproutError(f"cannot download wllama ({error}); run {_INSTALL}") from error
