"""The families of Transformers, as switches of one model. docs/public_models.md compares them."""

from typing import Literal, NamedTuple

ArchitectureName = Literal["gshard", "t5", "m2m", "marian"]
Activation = Literal["relu", "gelu", "swish", "swiglu", "geglu"]

GATED_ACTIVATIONS = ("swiglu", "geglu")


class Architecture(NamedTuple):
    """The defaults are our own model's."""

    norm: Literal["rms", "layer"] = "rms"
    norm_first: bool = True  # or else after each residual sum, and none at a stack's end
    biases: bool = False  # in attention and feed-forward layers
    # A learnt bias on attention's scores, or one of three arrangements of sinusoids.
    positions: Literal["relative", "interleaved", "fairseq", "halves"] = "interleaved"
    scales_scores: bool = True  # by the root of the head size
    scaled: Literal["input", "output"] = "input"  # where `model.scale_embeddings` acts
    output_bias: bool = False

    @property
    def norm_epsilon(self) -> float:
        return 1e-6 if self.norm == "rms" else 1e-5


ARCHITECTURES = {
    "gshard": Architecture(),
    "t5": Architecture(positions="relative", scales_scores=False, scaled="output"),
    "m2m": Architecture(norm="layer", biases=True, positions="fairseq"),
    "marian": Architecture(
        norm="layer", norm_first=False, biases=True, positions="halves", output_bias=True
    ),
}
