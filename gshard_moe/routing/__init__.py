"""Gates decide where tokens go; dispatchers move them.

Letters in names: G groups, S tokens a group, K choices a token, E experts, C slots an expert has
in a group, M model width.
"""

from gshard_moe.routing.gating import expert_capacity, top2_gating, topk_gating
from gshard_moe.routing.record import RouterStats, Routing

__all__ = ["RouterStats", "Routing", "expert_capacity", "top2_gating", "topk_gating"]
