"""The algorithm probes, against GPT-2 and estimators that are fitted again at each length."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from benchmarks.gpt2_peer import Peer
from benchmarks.subjects import small_and_large
from benchmarks.timing import Row, command, settled
from mechicl import probes

PROMPTS = 128


def _descent(xs: Tensor, ys: Tensor, steps: int) -> Iterator[Tensor]:
    """The weights after each step, at the largest stable rate."""
    gram, moment = xs.mT @ xs, xs.mT @ ys
    rate, weights = 1 / torch.linalg.eigvalsh(gram)[:, -1:, None], torch.zeros_like(moment)
    for _ in range(steps):
        weights = weights + rate * (moment - gram @ weights)
        yield weights


def _newton(xs: Tensor, ys: Tensor, steps: int) -> Iterator[Tensor]:
    gram, moment = xs.mT @ xs, xs.mT @ ys
    inverse = gram / (gram @ gram).norm(dim=(1, 2), keepdim=True)
    for _ in range(steps):
        inverse = 2 * inverse - inverse @ gram @ inverse
        yield inverse @ moment


def _adam(xs: Tensor, ys: Tensor) -> Tensor:
    weights = torch.zeros(len(xs), xs.shape[-1], 1, requires_grad=True)
    adam = torch.optim.Adam([weights], lr=5e-3)
    for _ in range(200):
        adam.zero_grad()
        (xs @ weights - ys).square().mean(1).sum().backward()
        adam.step()
    return weights.detach()


def _candidates(xs: Tensor, ys: Tensor, query: Tensor) -> list[Tensor]:
    """Predictions of the estimators that `algorithm` tries, but for the two that it fits."""
    gram, moment, identity = xs.mT @ xs, xs.mT @ ys, torch.eye(xs.shape[-1])
    fits = [torch.linalg.lstsq(xs, ys).solution, moment / xs.shape[1], _adam(xs, ys)]
    fits += [torch.linalg.solve(gram + each * identity, moment) for each in (0.01, 0.1, 1, 10)]
    fits += [*_descent(xs, ys, 3), *list(_newton(xs, ys, 10))[2::7]]
    distances = torch.cdist(query, xs)
    nearest = ys.mT.gather(2, distances.argsort())
    smoothed = [(-((distances / width) ** 2) / 2).softmax(-1) @ ys for width in (0.3, 1)]
    return [query @ w for w in fits] + [nearest[..., :k].mean(-1) for k in (1, 3)] + smoothed


def _solvers(xs: Tensor, ys: Tensor, query: Tensor) -> list[Tensor]:
    descent = list(_descent(xs, ys, 128))
    return [query @ w for w in [*(descent[2**n - 1] for n in range(8)), *_newton(xs, ys, 20)]]


def _at_each_length(fit: Callable[..., list[Tensor]], xs: Tensor, ys: Tensor) -> None:
    for k in range(1, xs.shape[1]):
        fit(xs[:, :k], ys[:, :k], xs[:, k : k + 1])


def algorithm_loop(peer: Peer, tests: int) -> None:
    """Each test's prompts as they are, and with their labels nudged up and down."""
    for seed in range(tests):
        drawn = peer.task.prompts(PROMPTS, seed)
        nudge = 0.02 * torch.randn_like(drawn.ys).sign()
        xs, ys = drawn.xs.repeat(3, 1, 1), torch.cat([drawn.ys, drawn.ys + nudge, drawn.ys - nudge])
        list(map(peer.predict, xs.split(64), ys.split(64)))
        _at_each_length(_candidates, xs, ys)


@torch.no_grad()
def steps_loop(peer: Peer) -> None:
    """A linear map after each block, fitted on 512 other prompts, and then both solvers."""

    def streams(xs: Tensor, ys: Tensor) -> Tensor:
        batches = torch.cat(list(map(peer.streams, xs.split(64), ys.split(64))), dim=1)
        return layer_norm(batches, batches.shape[-1:]).flatten(1, 2)

    fitted, drawn = peer.task.prompts(512, 1), peer.task.prompts(PROMPTS)
    features, labels = streams(fitted.xs, fitted.ys), fitted.ys.flatten(0, 1)
    maps = torch.stack([torch.linalg.lstsq(each, labels).solution for each in features])
    _ = streams(drawn.xs, drawn.ys) @ maps
    _at_each_length(_solvers, drawn.xs, drawn.ys)


def algorithms(folder: Path) -> Iterator[Row]:
    for size, run in small_and_large(folder):
        model, peer = run.model(), Peer(run.spec)
        tests = probes.algorithm(model, prompts=8)["test"].nunique()
        loops = {
            "algorithm": partial(algorithm_loop, peer, tests),
            "algorithm-steps": partial(steps_loop, peer),
        }
        for name, loop in loops.items():
            yield Row(
                f"{name}, {size}, {PROMPTS} prompts",
                settled(partial(probes.probe, name, model, prompts=PROMPTS)),
                settled(loop),
                "2x",
                command=command("probe", name, run.name, "--prompts", PROMPTS)[0],
            )
