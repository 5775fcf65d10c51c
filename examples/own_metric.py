"""A learned metric: how near a translation's meaning is to its reference's, in 50 languages.

pip install torch transformers
gshard-moe eval --workdir=runs/quickstart --plugin=examples/own_metric.py \\
    --set eval.metrics=similarity
"""

import functools

import torch
import transformers

import gshard_moe

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
BATCH = 64


@functools.cache
def encoder() -> tuple[transformers.PreTrainedTokenizerBase, transformers.PreTrainedModel]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer, transformers.AutoModel.from_pretrained(MODEL)


@torch.inference_mode()
def embedded(texts: list[str]) -> torch.Tensor:
    """The sum of each text's token vectors."""
    tokenizer, model = encoder()
    sums = []
    for first in range(0, len(texts), BATCH):
        own = texts[first : first + BATCH]
        batch = tokenizer(own, padding=True, truncation=True, return_tensors="pt")
        x_BLM = model(**batch).last_hidden_state
        sums.append((x_BLM * batch["attention_mask"][..., None]).sum(1))
    return torch.cat(sums)


@gshard_moe.register_metric("similarity")
def similarity(sources: list[str], translations: list[str], references: list[str]) -> list[float]:
    return torch.cosine_similarity(embedded(translations), embedded(references)).tolist()
