# The best dense model that we found for the text and the time of mix32.
extends: mix32
model: {num_experts: 1, expert_hidden: null}
