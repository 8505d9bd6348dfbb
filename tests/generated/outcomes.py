"""Playing a scenario, and every way in which compiled code is seen to differ from eager."""

import contextlib
import warnings

import torch
from torch.autograd import forward_ad

from tests.generated import scenarios

_TOLERANCE = 2e-3  # of a tensor's largest element: saturated scores magnify rounding
_STOCK = {"attnfuse": "inductor", "attnfuse_eager": "eager"}


def play(step, scenario, call, edited=(), dtype=torch.float32):
    """What a user could observe of one call, by name. `edited` are overwritten before backward."""
    given = scenarios.inputs(scenario, call, dtype)
    versions = {name: tensor._version for name, tensor in given.items()}
    seen, arguments = {}, dict(given)
    with forward_ad.dual_level() if scenario[f"tangent {call}"] else contextlib.nullcontext():
        if scenario[f"tangent {call}"]:
            arguments["k"] = forward_ad.make_dual(given["k"], given["k"].detach().flip(-1))
        out, extra = step(*(arguments[name] for name in scenarios.NAMES))
        if scenario[f"tangent {call}"]:
            tangent = forward_ad.unpack_dual(out).tangent
            seen["the tangent"] = torch.zeros_like(out) if tangent is None else tangent
    storages = {name: tensor.untyped_storage().data_ptr() for name, tensor in given.items()}
    for name, result in {"result": out, "extra": extra}.items():
        if result is not None:
            storage = result.untyped_storage().data_ptr()
            seen[name] = result.detach().clone()
            seen[f"{name}: strides"] = [s for s, n in zip(result.stride(), result.shape) if n > 1]
            seen[f"{name}: aliases"] = [n for n, other in storages.items() if other == storage]
            seen[f"{name}: requires_grad"] = result.requires_grad
    seen["result: is a view"] = out._is_view()
    seen["versions"] = [name for name, tensor in given.items() if tensor._version > versions[name]]
    seen |= {name: tensor.detach().clone() for name, tensor in given.items()}
    if out.requires_grad:
        for name in edited:
            _overwrite(out if name == "result" else given[name])
        upstream = torch.arange(out.numel()).view(out.shape).to(out.dtype).sin()
        learnt = [given[name] for name in scenario["learnt"]]
        found = torch.autograd.grad(out, learnt, upstream, materialize_grads=True)
        seen |= {f"gradient of {name}": g for name, g in zip(scenario["learnt"], found)}
    return seen


def _overwrite(tensor):
    if tensor.grad_fn is not None:
        tensor += 1.5
    else:
        tensor.detach().fill_(1)


@contextlib.contextmanager
def _without_subnormals():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _allowed_edits(step, scenario, call):
    wanted = {None: [], "result": ["result"]}.get(scenario[f"edit {call}"])
    allowed = []
    for name in [*scenarios.NAMES, "result"] if wanted is None else wanted:
        with contextlib.suppress(RuntimeError):
            play(step, scenario, call, [name])
            allowed.append(name)
    return allowed


def _differences(found, expected, exact, keeps_nan):
    """Values count where eager is sound: near its own results in float64 and without subnormals."""
    for name, theirs in expected.items():
        ours = found.get(name)
        if name.startswith("gradient") and not (keeps_nan or expected["result"].isfinite().all()):
            continue  # a row whose result is NaN may spoil the gradients of all its keys
        if not isinstance(theirs, torch.Tensor):
            same = ours == theirs
        elif ours is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            same = False
        elif not theirs.is_floating_point():
            same = torch.equal(ours, theirs)
        else:
            ours, theirs, finite = ours.double(), theirs.double(), theirs.isfinite()
            bound = _TOLERANCE * max([1.0, *theirs[finite].abs().tolist()])
            errors = ((theirs - other[name]).abs()[finite] for other in exact)
            is_sound = all((error <= bound / 10).all() for error in errors)
            same = not is_sound or ((ours - theirs).abs()[finite] <= bound).all()
            if keeps_nan and name == "result":
                same = same and not ours[~finite].isfinite().any()
        if not same:
            yield name


def _faults(scenario, backend):
    torch.compiler.reset()
    step = scenarios.function(scenario)
    compiled = torch.compile(scenarios.function(scenario), backend=backend)
    for call in (0, 1):
        try:
            edited = _allowed_edits(step, scenario, call)
            expected = play(step, scenario, call, edited)
            exact = [play(step, scenario, call, edited, torch.float64)]
            with _without_subnormals():
                exact.append(play(step, scenario, call, edited))
        except (RuntimeError, IndexError, AttributeError, TypeError):
            continue  # eager refuses it
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "attnfuse")
                found = play(compiled, scenario, call, edited)
        except Exception as error:
            yield f"raises {type(error).__name__}", " ".join(str(error).split())[:300]
            return
        is_tame = scenario[f"numbers {call}"] == "tame" and scenario[f"lengths {call}"][1] < 100
        for name in _differences(found, expected, exact, keeps_nan=is_tame):
            yield name, f"in call {call}"


def faults(scenario, backend):
    """What differs from eager. PyTorch's own backend may refuse a program, or give a result other
    flags, or read an input again in backward. Only that is passed over, where it does the same."""
    torch.set_default_dtype(scenario["default dtype"])
    try:
        found = dict(_faults(scenario, backend))
        mild = {name for name in found if name.startswith("raises") or ":" in name}
        mild |= found.keys() & {"versions"}
        if scenarios.EVERY_EDIT in scenario.values():
            mild |= {name for name in found if name.startswith("gradient")}
        shared = mild & dict(_faults(scenario, _STOCK[backend])).keys() if mild else ()
        return {name: detail for name, detail in found.items() if name not in shared}
    finally:
        torch.set_default_dtype(torch.float32)


def simplest(scenario, backend, fault):
    for name, options in scenarios.CHOICES.items():
        plainer = scenario | {name: options[0]}
        if plainer != scenario and fault in faults(plainer, backend):
            scenario = plainer
    return scenario


def described(scenario):
    unusual = {n: c for n, c in scenario.items() if c != scenarios.CHOICES[n][0]}
    return f"{unusual}\n{scenarios.source(scenario)}"
