import torch
from attnfuse import ops, torch_internals as internals
from attnfuse.passes.capture import capture
from attnfuse.passes.plan import make_plan
from attnfuse.passes.splice import Splicer
import os


def rewrite(gm):
    trace = capture(gm)
    left = False
    if trace is None:
        return False
    for t in trace.with_bodies():
        plan = make_plan(t, t is trace)
        for l in plan.left_alone:
            left |= l.is_attention
            if os.environ.get("DBG"):
                print("  left:", l.is_attention, l.decline.reason)
        if os.environ.get("DBG") == "2":
            for f in plan.fusions[:1]:
                print(f.calls[0].text)
            for w in plan.writes:
                print(w.call and w.call.text)
        if plan.fusions or plan.writes:
            t.module.graph = Splicer(t, plan.replacements, plan.delays).build()
            t.module.recompile()
            if os.environ.get("DBG") == "2":
                print(t.module.code)
    return left


def eager_backend(gm, inputs):
    rewrite(gm)
    return gm.forward


def inductor_backend(gm, inputs):
    left = rewrite(gm)
    return internals.inductor_compile(gm, inputs, {"pattern_matcher": False} if left else {})
