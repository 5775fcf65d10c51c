# The dense rival of mix32, for the same time. It too has not been run for this long.
extends: mix32
model: {num_experts: 1, width: 160, hidden: 480, expert_hidden: null, heads: 5}
