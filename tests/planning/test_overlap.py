"""Reading compiled programs, on short texts in the form that the GPU compiler prints."""

import pytest

from gshard_moe.planning.compiler import overlapped_all_to_alls
from gshard_moe.sharding.collectives import count_collectives

CALLED = """
%fused_dot (a: f32[8,8]) -> f32[8,8] {
  %a = f32[8,8]{1,0} parameter(0)
  ROOT %dot = f32[8,8]{1,0} dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%fused_add (b: f32[8,8]) -> f32[8,8] {
  %b = f32[8,8]{1,0} parameter(0)
  ROOT %add = f32[8,8]{1,0} add(%b, %b)
}
"""
WRAPPED = """
%wrapped (c: f32[8,8]) -> f32[8,8] {
  %c = f32[8,8]{1,0} parameter(0)
  ROOT %exchange = f32[8,8]{1,0} all-to-all(%c), dimensions={0}
}
"""
LINES = {
    "start": "%s = ((f32[8,8]{1,0}), f32[8,8]{1,0}) all-to-all-start(%x), dimensions={0}",
    "done": "%d = f32[8,8]{1,0} all-to-all-done(%s)",
    "async": "%s = ((f32[8,8]{1,0}), f32[8,8]{1,0}) async-start(%x), calls=%wrapped",
    "await": "%d = f32[8,8]{1,0} async-done(%s)",
    "sync": "%d = f32[8,8]{1,0} all-to-all(%x), dimensions={0}",
    "cublas": '%p = (f32[8,8]{1,0}, s8[4]{0}) custom-call(%x), custom_call_target="__cublas$gemm"',
    "triton": "%q = f32[8,8]{1,0} fusion(%x), kind=kCustom, calls=%fused_dot",
    "add": "%r = f32[8,8]{1,0} fusion(%x), kind=kLoop, calls=%fused_add",
    "scan": '%v = f32[8,8]{1,0} while(%x), body=%fused_dot, backend_config={"known_trip_count":{}}',
    "loop": "%w = f32[8,8]{1,0} while(%x), body=%fused_dot",
    "reduce": "%t = f32[8,8]{1,0} all-reduce-start(%x), to_apply=%fused_add",
    "reduced": "%u = f32[8,8]{1,0} all-reduce-done(%t)",
}


def program(schedule):
    body = "".join(f"  {LINES[name]}\n" for name in schedule.split())
    called = CALLED + WRAPPED * ("async" in schedule)
    return f"HloModule m\n{called}\nENTRY %main (x: f32[8,8]) -> f32[8,8] {{\n{body}}}\n"


@pytest.mark.parametrize(
    ("schedule", "overlapped"),
    [
        ("start cublas done", 1),
        ("start triton cublas done", 1),
        ("async triton await", 1),
        ("reduce start reduced cublas done", 1),
        ("start scan done", 1),
        ("start loop done", 0),
        ("start add done", 0),
        ("cublas start done triton", 0),
        ("async await cublas", 0),
        ("reduce sync cublas reduced", 0),
    ],
)
def test_an_all_to_all_overlaps_only_a_product_before_its_end(schedule, overlapped):
    assert overlapped_all_to_alls(program(schedule)) == overlapped
    assert count_collectives(program(schedule))["all-to-all"] == 1
    assert count_collectives(program(schedule)).get("all-reduce", 0) == ("reduce" in schedule)
