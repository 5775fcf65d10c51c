"""The other libraries that a model can be exported to, and what each cannot hold."""

from gshard_moe.config import Config
from gshard_moe.convert import to_ctranslate2, to_transformers
from gshard_moe.data.tokenizers.vocabulary import Vocabulary

FORMATS = {"transformers": to_transformers, "ctranslate2": to_ctranslate2}


def misfits(config: Config, vocabulary: Vocabulary) -> dict[str, str]:
    """For each format that cannot hold this model, why not."""
    reasons = {name: list(module.misfits(config, vocabulary)) for name, module in FORMATS.items()}
    return {name: "; ".join(own) for name, own in reasons.items() if own}
