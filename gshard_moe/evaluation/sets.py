"""A config's held-out sets by name: `dev`, and one test set for each `name` in `data.test`."""

from gshard_moe.config import Config
from gshard_moe.errors import UserError, suggest


def set_names(config: Config, split: str) -> list[str]:
    """The sets that `--split` stands for. Sources without a name make up the set `test`."""
    names = list(dict.fromkeys(source.name or "test" for source in config.data.test))
    if split == "test":
        return names or ["test"]
    if split not in ("dev", *names):
        hint = suggest(split, {"dev", "test", *names})
        raise UserError(f"--split is dev or test, or a test set's name; got '{split}'. {hint}")
    return [split]


def with_only(config: Config, name: str) -> Config:
    """Without the other test sets."""
    sources = [source for source in config.data.test if (source.name or "test") == name]
    return config.updated(data=config.data.updated(test=sources))
