from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

from moe.parallel.dispatch import DISPATCHERS, BoundedDispatcher, ChunkedDispatcher
from moe.parallel.grad_norm import clipping_divisor, divide_gradients, gradient_norm
from moe.registry import BACKENDS
from tests.experts.cases import Problem, apply_backend, differentiate, make_problem, oracle
from tests.experts.test_backends import DOUBLES
from tests.support import assert_close


def shared_problem():
    torch.manual_seed(0)
    problem = make_problem(tokens=40, experts=8, sentinels=0.3)
    problem.ids[:10] = 8  # the first rank holds nothing but padding
    return problem


def dispatched(dispatcher, backend, folder):
    rank, whole = dist.get_rank(), shared_problem()
    tensors = {name: tensor.chunk(4)[rank] for name, tensor in whole.tensors.items()}
    own = Problem(tensors, whole.ids.chunk(4)[rank], whole.upstream.chunk(4)[rank])

    def layer(leaves):
        def experts(hidden, ids, weights, hints):
            assert hints.max_slots is None or hints.max_slots >= (ids < 2).sum()
            arrived = leaves | {"hidden": hidden, "weights": weights}
            return apply_backend(BACKENDS[backend.split("-")[0]], Problem({}, ids, None), arrived, **vars(hints))

        transfer = DISPATCHERS[dispatcher](dist.group.WORLD, 8).dispatch(leaves["hidden"], own.ids, leaves["weights"])
        return transfer.finish(experts)

    if backend not in DOUBLES:
        return differentiate(layer, own)
    with DOUBLES[backend](folder / str(rank)):
        return differentiate(layer, own)


@pytest.mark.parametrize("backend", ["reference", "grouped_mm", *DOUBLES])
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_every_backend_behind_every_dispatcher(on_ranks, tmp_path, dispatcher, backend):
    parts = on_ranks(4, dispatched, dispatcher, backend, tmp_path)
    assert_close({name: torch.cat([part[name] for part in parts]) for name in parts[0]}, oracle(shared_problem()))


class HostSyncs(TorchDispatchMode):
    """Counts the operators whose result, or its shape, the host would have to fetch from a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        masked = "index" in function.name() and any(getattr(i, "dtype", None) == torch.bool for i in _indices(args))
        dynamic = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        self.count += bool(masked or (dynamic and function is not torch.ops.aten.index.Tensor))
        return function(*args, **kwargs or {})


def _indices(args):
    return args[1] if isinstance(args[1], list) else []


def trusting(group, num_experts):
    dispatcher = BoundedDispatcher(group, num_experts, max_load=1.0)
    dispatcher.trusting, dispatcher.overflowed = True, torch.tensor(False)
    return dispatcher


def count_host_syncs(dispatcher, pad_to):
    problem, syncs, tolist = make_problem(experts=8), HostSyncs(), torch.Tensor.tolist

    def counted(tensor):
        syncs.count += 1
        return tolist(tensor)

    def layer(leaves):
        transfer = DISPATCHERS.get(dispatcher, trusting)(dist.group.WORLD, 8).dispatch(
            leaves["hidden"], problem.ids, leaves["weights"], pad_to
        )
        return transfer.finish(lambda rows, ids, weights, _: rows * weights.sum(1, keepdim=True)).sum()

    with pytest.MonkeyPatch.context() as patch, syncs:
        patch.setattr(torch.Tensor, "tolist", counted)
        layer({name: tensor.requires_grad_() for name, tensor in problem.tensors.items()}).backward()
    return syncs.count


@pytest.mark.parametrize(
    ("dispatcher", "pad_to", "syncs"),
    [("all_to_all", None, 1), ("all_to_all", 100, 0), ("all_gather", None, 0), ("bounded", None, 0)],
)
def test_host_syncs_per_layer(on_ranks, dispatcher, pad_to, syncs):
    assert on_ranks(2, count_host_syncs, dispatcher, pad_to) == [syncs] * 2


def order_of_events():
    """Of two chunks: a collective of hidden states starts (s) or is waited for (w), or the experts compute (e)."""
    problem, events, inner = make_problem(experts=8), [], DISPATCHERS["all_gather"](dist.group.WORLD, 8)
    hidden, weights = problem.tensors["hidden"].requires_grad_(), problem.tensors["weights"]

    def noted(collective):
        def start(rows):
            result, work = collective(rows)
            if rows.shape[1] != hidden.shape[1]:
                return result, work
            events.append("s")
            return result, SimpleNamespace(wait=lambda: (events.append("w"), work.wait()))

        return start

    def experts(rows, *_):
        events.append("e")
        (output := 2 * rows).register_hook(lambda _: events.append("e"))
        return output

    inner._gather, inner._scatter_sums = noted(inner._gather), noted(inner._scatter_sums)
    output = ChunkedDispatcher(inner, 2).dispatch(hidden, problem.ids, weights).finish(experts)
    events.append(" ")
    output.sum().backward()
    return "".join(events)


def test_one_chunk_travels_while_the_other_computes_in_both_directions(on_ranks):
    assert on_ranks(2, order_of_events) == ["ssweswesww ssweswesww"] * 2


def norm_before_and_after_clipping():
    dense, experts = (init_device_mesh("cpu", (2,), mesh_dim_names=(name,)) for name in ("dense", "ep"))
    grads = [
        DTensor.from_local(torch.tensor([3.0]), dense, [Replicate()]),
        DTensor.from_local(torch.tensor([[4.0, 12.0][dist.get_rank()]]), experts, [Shard(0)]),
    ]
    parameters = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    before = gradient_norm(parameters)
    divide_gradients(parameters, clipping_divisor(before, 2.0))
    return [before.item(), gradient_norm(parameters).item()]


def test_the_norm_spans_meshes(on_ranks):
    assert_close(on_ranks(2, norm_before_and_after_clipping), [[13.0, 2.0]] * 2)
