"""SmolLM2 on Multi30k's French and English. Each ratio is the peer's time over ours.

LoRA's peer is Transformers with PEFT, and that of translating is CTranslate2.
"""

import gzip
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import peft
import sacrebleu
import torch
import transformers

import ctranslate2_peer
import gshard_moe
import timing
from gshard_moe.config import Direction
from gshard_moe.data.batching.batches import in_batches, joined_batch
from gshard_moe.data.batching.packing import pack, pack_for
from gshard_moe.kernels.choice import fastest_dtype
from gshard_moe.training.schedule import learning_rate
from gshard_moe.training.step import TrainStep
from real_text import RAW

MODEL, DIRECTION = "HuggingFaceTB/SmolLM2-135M-Instruct", Direction("fr", "en")
LORA, PRECISIONS = "lora_vs_peft", {"float32_vs_ct2": "float32", "int8_vs_ct2": "int8"}
RANK, ROWS, ROW_LENGTH = 16, 2, 512
SENTENCES, TRIAL, LONGEST = 256, 64, 48


def lines(folder: Path, name: str) -> list[str]:
    return gzip.decompress((folder / f"{name}.gz").read_bytes()).decode().splitlines()


class OurLora:
    """The step that `train` runs, always on the first `pairs`, as many as fit a batch."""

    def __init__(self, folder: Path, sources: list[str], targets: list[str]) -> None:
        settings = f"train.lora.rank={RANK}", "train.label_smoothing=0"
        batch = f"data={{batch_rows: {ROWS}, row_length: {ROW_LENGTH}}}"
        config = gshard_moe.load_run_config(None, [*settings, batch], init_from=folder)
        model = gshard_moe.TrainedModel.load(folder, config=config)
        model.precision = config.train.lora.precision
        model.restore(0)
        vocabulary, self._base = model.vocabulary, model.weights
        prompts, labels = map(list, vocabulary.encode(DIRECTION, sources, targets, ROW_LENGTH))
        fits = (
            len(pack_for(vocabulary, prompts[:n], labels[:n], ROW_LENGTH)) <= ROWS
            for n in range(1, 99)
        )
        count = sum(itertools.takewhile(bool, fits))
        self.pairs = prompts[:count], labels[:count]
        rows = pack_for(vocabulary, *self.pairs, ROW_LENGTH)
        [batch] = in_batches({DIRECTION: rows}, ROWS, vocabulary, config.model.routing)
        self._batch = {name: array[None] for name, array in batch.items()}
        program = TrainStep(config, model.sizes, model.mesh)
        self._update, self._state = program.compile(), program.initial_state()
        self._train = config.train
        self.losses: list[float] = []

    def __call__(self) -> None:
        step = len(self.losses) + 1
        rate = learning_rate(self._train.optimizer, self._train.steps, step)
        given = self._state, self._batch, np.int32(step), np.float32(rate)
        self._state, metrics = self._update(*given, base=self._base)
        self.losses.append(float(metrics["loss"]))


class PeftLora:
    """On the same pairs, packed or padded. As ours does, it scores only the targets."""

    def __init__(self, pairs: Any, packed: bool, compiled: bool) -> None:
        packings = (pack(*pairs, length, joined=True) for length in range(128, ROW_LENGTH + 1))
        batch = joined_batch(min(packings, key=np.size), end=pairs[1][0][-1])  # the least padding
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        settings = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
        self._model = peft.get_peft_model(model, settings).train().get_base_model()
        for layer in self._model.model.layers if compiled else ():
            layer.compile(dynamic=False)
        self._trained = [w for w in self._model.parameters() if w.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, 1e-4, weight_decay=0, fused=True)
        label_BL = np.where(batch["target_segment"] > 0, batch["target"], -1)
        arrays = [batch["target_input"], batch["target_position"], label_BL]
        segment_BL = batch["source_segment"] + batch["target_segment"]
        tensors = [torch.tensor(x).long() for x in arrays]
        self._inputs = tensors if packed else [_padded(x, segment_BL) for x in tensors]
        if not packed:
            self._inputs[:2] = self._inputs[0].clamp(0), None
        self.losses: list[float] = []

    def __call__(self) -> None:
        token_BL, position_BL, label_BL = self._inputs
        with torch.autocast("cpu", torch.bfloat16, enabled=fastest_dtype() == "bfloat16"):
            y = self._model.model(token_BL, position_ids=position_BL, use_cache=False)
            logits_NV = self._model.lm_head(y.last_hidden_state[label_BL >= 0])
            loss = torch.nn.functional.cross_entropy(logits_NV.float(), label_BL[label_BL >= 0])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(loss.item())


def _padded(x_BL: torch.Tensor, segment_BL: np.ndarray) -> torch.Tensor:
    """A row for each pair."""
    rows = zip(x_BL, segment_BL, strict=True)
    pairs = [x_L[own_L == n] for x_L, own_L in rows for n in range(1, own_L.max() + 1)]
    return torch.nn.utils.rnn.pad_sequence(pairs, batch_first=True, padding_value=-1)


def lora(ours: Path, text: Path, pairs: timing.Pairs, notes: dict[str, Any]) -> float:
    own = OurLora(ours, lines(text, "val.fr"), lines(text, "val.en"))

    def best(*choices: tuple[bool, bool]) -> tuple[bool, bool]:
        runs = {str(choice): PeftLora(own.pairs, *choice) for choice in choices}
        seconds = timing.alternate(runs, 2)
        return min(choices, key=lambda choice: min(seconds[str(choice)]))

    packed, _ = best((True, False), (False, False))
    _, compiled = best((packed, False), (packed, True))
    peer = PeftLora(own.pairs, packed, compiled)
    ratio = pairs.ratio({"LoRA step, PEFT": peer, "LoRA step, ours": own}, 5)
    losses = f"first losses {peer.losses[0]:.4f} and {own.losses[0]:.4f}"
    notes[LORA] = f"{len(own.pairs[0])} pairs; PEFT with {packed=} and {compiled=}; {losses}"
    return ratio


def translating(
    key: str, scratch: Path, text: Path, pairs: timing.Pairs, notes: dict[str, Any]
) -> float:
    """Greedy, from text to text. The peer has its own converter, and caches the prompt's start."""
    sources, precision = lines(text, "val.fr")[:SENTENCES], PRECISIONS[key]
    translator = gshard_moe.Translator.load(scratch / "ours")
    if not (scratch / "peer").exists():
        ctranslate2.converters.TransformersConverter(MODEL).convert(str(scratch / "peer"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    _, before, after, _ = translator.vocabulary.frame(DIRECTION)
    start = tokenizer.tokenize(before)

    def tokenized() -> list[list[str]]:
        return [tokenizer.tokenize(before + line + after)[len(start) :] for line in sources]

    options = {"beam_size": 1, "max_length": LONGEST}
    translate, settings = ctranslate2_peer.fastest(
        *(scratch / "peer", precision, tokenized()[:TRIAL], 1),
        **options | {"static_prompt": start, "include_prompt_in_result": False},
    )
    found: dict[str, list[str]] = {}

    def peer() -> None:
        found["peer"] = list(map(tokenizer.convert_tokens_to_string, translate(tokenized())))

    def own() -> None:
        found["ours"] = translator.translate(
            sources, "en", "fr", precision=precision, **options, **RAW
        )

    ratio = pairs.ratio({f"{precision}, CTranslate2": peer, f"{precision}, ours": own}, 2)
    references = [lines(text, "val.en")[:SENTENCES]]
    bleu = {k: round(sacrebleu.corpus_bleu(x, references).score, 1) for k, x in found.items()}
    same = sum(a.split() == b.split() for a, b in zip(*found.values(), strict=True))
    notes[key] = f"CTranslate2 with {settings}; BLEU: {bleu}; {same} lines are the same"
    return ratio


def main() -> None:
    parser = timing.command_line(__doc__, [LORA, *PRECISIONS])
    corpora = os.environ.get("GSHARD_MOE_TEST_DATA")
    help = "the folder with val.fr.gz and val.en.gz; by default $GSHARD_MOE_TEST_DATA/multi30k"
    default = corpora and Path(corpora, "multi30k")
    parser.add_argument("--text", type=Path, default=default, required=not corpora, help=help)
    arguments = parser.parse_args()
    pairs, ratios, notes = timing.Pairs(), {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        gshard_moe.import_model(MODEL, ours := Path(scratch, "ours"))
        for key in arguments.keys:
            if key == LORA:
                ratios[key] = lora(ours, arguments.text, pairs, notes)
            else:
                ratios[key] = translating(key, Path(scratch), arguments.text, pairs, notes)
    timing.report(pairs.seconds, ratios, settings=notes)


if __name__ == "__main__":
    main()
