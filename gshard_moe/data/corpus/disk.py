"""The disk that training needs for a corpus, judged from the sizes of its files."""

from gshard_moe.config import DataConfig
from gshard_moe.data.files.download import is_url, split_archive
from gshard_moe.data.files.patterns import PLACEHOLDER, files_named
from gshard_moe.errors import RunError, UserError

_CACHE_PER_BYTE = 1.5  # of text: its staged copy, its rows and their hashes
_EXPANSION = 3.5  # of compressed text
_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".parquet")


def cache_bytes(data: DataConfig) -> int | None:
    """What each host's cache takes to prepare the corpus. None if its size cannot be seen."""
    if data.prepared:
        return 0
    sources = [source for source in data.train if source.kind != "cldr"]  # which is tiny
    names = (name for source in sources for name in source.files.values() or [str(source)])
    patterns = {PLACEHOLDER.sub("*", split_archive(name)[0]) for name in names}
    if not data.train or any(map(is_url, patterns)):
        return None
    try:
        found = [files_named(pattern, {}) for pattern in patterns]
    except (UserError, RunError):  # a plan is often made where the bucket is out of reach
        return None
    if not all(found):
        return None
    files = {file for own in found for file in own}
    text = sum(x.size * (_EXPANSION if x.name.endswith(_COMPRESSED) else 1) for x in files)
    return round(_CACHE_PER_BYTE * text)
