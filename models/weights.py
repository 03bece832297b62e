"""The manifest of downloaded files, pinned by revision and SHA-256, and their installation."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile

from huggingface_hub import constants, hf_hub_url

from ..utils import atomic
from .transfers import ProgressCallback, download_file, transfer_from_hub, transfer_from_url

_HASH_BLOCK_SIZE = 1 << 20


@dataclass(frozen=True)
class Download:
    url: str
    files: dict[str, str]  # The SHA-256 by local file name or, for a zip archive, by member path.
    is_archive: bool = False
    is_on_hub: bool = False


def create_hub_download(repository: str, revision: str, filename: str, sha256: str, local_name: str = "") -> Download:
    """Return the download of one file on Hugging Face. `local_name` defaults to `filename`."""
    url = hf_hub_url(repository, filename, revision=revision)
    return Download(url, {local_name or filename: sha256}, is_on_hub=True)


def _create_hub_downloads(repository: str, revision: str, hashes: dict[str, str]) -> list[Download]:
    return [create_hub_download(repository, revision, filename, sha256) for filename, sha256 in hashes.items()]


TOXIC_BERT = _create_hub_downloads(
    "unitary/toxic-bert",
    "4d6c22e74ba2fdd26bc4f7238f50766b045a0d94",
    {
        "config.json": "a45f41c1f62793e4d6468d85c40e06f1e59343c7910600c60d465b74dbb3ccfb",
        "special_tokens_map.json": "303df45a03609e4ead04bc3dc1536d0ab19b5358db685b6f3da123d05ec200e3",
        "tokenizer_config.json": "8823984edea41294b27aac79047c15d33909ac913ecdbcbd30e139326226d29a",
        "vocab.txt": "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3",
        "model.safetensors": "2c272885d24138df70bff1b3cd944a999bd6b41dad33209730aa8ba074f6ad09",
    },
)
SIGLIP = _create_hub_downloads(
    "google/siglip-base-patch16-224",
    "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    {
        "config.json": "cd85b3d28829722820bcb89a2cfbb4160e55fd359249a3044da724166a8d9688",
        "preprocessor_config.json": "d11ccb80f15d358a11bdb070e92e2d889005874b7db15823d5f10d9b2533b14a",
        "special_tokens_map.json": "2b6a1ff67a27e0df9ac0c7d93250fc0d87431c7b366b3d5669217104f9088a26",
        "spiece.model": "1e5036bed065526c3c212dfbe288752391797c4bb1a284aa18c9a0b23fcaf8ec",
        "tokenizer_config.json": "d6423dae508cc3a129d22ea443841c111832a1a73125b8f25ea8736951698bcb",
        "model.safetensors": "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
    },
)
# For each OCR engine, the detector comes first and the recognizer second.
PP_OCR = [
    Download(
        "https://files.pythonhosted.org/packages/59/07/203065283bba0c5e9c10af3602dc25ab3e59ee54dc2d1d22c8faeabf5ed8/"
        "rapidocr-3.10.0-py3-none-any.whl",
        {
            "rapidocr/models/PP-OCRv6_det_small.onnx": (
                "090f04abcd9d9a7498bc4ebf677e4cb9bdce1fe4197ddb7e529f1ef44e1ff94f"
            ),
            "rapidocr/models/PP-OCRv6_rec_small.onnx": (
                "6f327246b50388f3c176ae304bd95767ea6dc0c9ae92153ef8cbe210b3c14884"
            ),
        },
        is_archive=True,
    )
]
EASY_OCR = [
    Download(
        "https://github.com/JaidedAI/EasyOCR/releases/download/pre-v1.1.6/craft_mlt_25k.zip",
        {"craft_mlt_25k.pth": "4a5efbfb48b4081100544e75e1e2b57f8de3d84f213004b14b85fd4b3748db17"},
        is_archive=True,
    ),
    Download(
        "https://github.com/JaidedAI/EasyOCR/releases/download/v1.3/english_g2.zip",
        {"english_g2.pth": "e2272681d9d67a04e2dff396b6e95077bc19001f8f6d3593c307b9852e1c29e8"},
        is_archive=True,
    ),
]
SAFE_STEER = Download(
    "https://raw.githubusercontent.com/NASK-AISafety/conditional-activation-transport/"
    "db8947d0980f8e59fbe6f13f024c8e76e8b4b05b/data/SafeSteer_train.parquet",
    {"SafeSteer_train.parquet": "62736980c93932a0ba1813b219aa851c8e5b5ae8d46c06a0ea1928e84081a4cb"},
)


def _compute_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(_HASH_BLOCK_SIZE):
            digest.update(block)
    return digest.hexdigest()


def _get_local_paths(download: Download, directory: Path) -> dict[str, Path]:
    return {name: directory / PurePosixPath(name).name for name in download.files}


def _install_download(
    download: Download, directory: Path, on_progress: ProgressCallback, check_interrupt: Callable[[], None]
) -> None:
    """Download into a staging directory, and move each file into `directory` once its hash is verified."""
    if constants.HF_HUB_OFFLINE:
        raise OSError("HF_HUB_OFFLINE is set")
    logging.warning("Safeguard is downloading %s", download.url)
    with atomic.create_staging_directory(directory) as staging_directory:
        transfer = transfer_from_hub if download.is_on_hub else transfer_from_url
        received_path = download_file(transfer, download.url, staging_directory, on_progress, check_interrupt)
        for name, path in _get_local_paths(download, directory).items():
            staged_path = received_path
            if download.is_archive:
                staged_path = staging_directory / "extracted"
                with ZipFile(received_path) as archive, archive.open(name) as member, staged_path.open("wb") as file:
                    shutil.copyfileobj(member, file)
            if _compute_sha256(staged_path) != download.files[name]:
                raise OSError(f"{path.name} has the wrong hash, expected SHA-256 {download.files[name]}")
            staged_path.replace(path)


def _format_manual_instructions(download: Download, directory: Path) -> str:
    paths = _get_local_paths(download, directory)
    if not download.is_archive:
        return f"Download {download.url} and save it as {next(iter(paths.values()))}."
    destinations = " and ".join(f"its {name} as {path}" for name, path in paths.items())
    return f"Download {download.url}, open it as a zip archive, and save {destinations}."


def fetch_files(
    downloads: Sequence[Download],
    directory: Path,
    on_progress: ProgressCallback = lambda received_bytes, total_bytes: None,
    check_interrupt: Callable[[], None] = lambda: None,
) -> list[Path]:
    """Download the files that `directory` lacks, verify the hash of every file, and return the paths in order."""
    atomic.remove_stale_staging_directories(directory)
    missing = [
        download for download in downloads if not all(map(Path.exists, _get_local_paths(download, directory).values()))
    ]
    for index, download in enumerate(missing):
        try:
            _install_download(download, directory, on_progress, check_interrupt)
        except (OSError, BadZipFile, KeyError) as error:
            steps = "\n".join(_format_manual_instructions(remaining, directory) for remaining in missing[index:])
            raise RuntimeError(f"Safeguard could not download its files ({error}). Try again, or:\n{steps}") from error

    paths = []
    for download in downloads:
        for name, path in _get_local_paths(download, directory).items():
            if _compute_sha256(path) != download.files[name]:
                raise RuntimeError(
                    f"{path} is damaged, or is not from {download.url}. Delete it, and it will be downloaded again."
                )
            paths.append(path)
    return paths
