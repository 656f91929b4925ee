"""The CUDA kernels against CuPy and the card's own limits: python -m benchmarks.gpu [CASE ...]

Figures from the tests' simulated device mean nothing.
"""

import argparse
import math
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import cupyx
import numpy as np

import propagate
from benchmarks import files, peers
from benchmarks.gpu_tuning import SCALES, labelled, pooling, whole_calls
from benchmarks.measuring import alternate, hardware, process_cost, verdict
from benchmarks.scenes import write_scene
from propagate.engine import tuned
from propagate.executors.threads import usable_cores
from propagate.limits import Limits
from propagate.numerics.encoding import Encoding
from propagate_kernels.calls import Graph, call_for
from propagate_kernels.cuda import availability
from propagate_kernels.evaluation import evaluate
from propagate_kernels.graph import F32, Expr
from propagate_kernels.quantization import Coded


def composed(kappa: Any, path: Any) -> Any:
    """As a CuPy user writes it."""
    tau = (kappa.astype(np.float32) * np.float32(-2e-5)) * (
        path.astype(np.float32) * np.float32(0.2)
    )
    return cupy.where((kappa == 65535) | (path == 255), np.float32("nan"), cupy.exp(tau))


def race(contenders: Mapping[str, Callable[[], Any]], pixels: int, rounds: int) -> list[float]:
    def finished(contender: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: (contender(), cupy.cuda.runtime.deviceSynchronize())

    seconds = alternate({name: finished(one) for name, one in contenders.items()}, rounds)
    for name, time in seconds.items():
        print(f"  {name:<16} {time * 1e3:9.3f} ms, {7 * pixels / time / 1e9:7.1f} GB/s")
    return list(seconds.values())


def random_codes(pixels: int) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.integers(0, np.iinfo(t).max, pixels, t, endpoint=True) for t in SCALES]


def on_the_device(pixels: int, rounds: int) -> None:
    print(f"{pixels:,} pixels of uint16 + uint8 on the device: 7 bytes move for each")
    kappa, path = random_codes(pixels)
    codes = cupy.asarray(kappa), cupy.asarray(path)
    operands, fused = [labelled(one) for one in codes], cupy.fuse(composed)
    source, target = (cupy.empty(7 * kappa.size // 2, "u1") for _ in range(2))
    result = propagate.transmittance(*operands, backend="cuda").data
    np.testing.assert_allclose(result[:9999].get(), composed(*codes)[:9999].get(), 1e-5)
    coded = tuple(
        Coded.of(one, None, Encoding(SCALES[one.dtype.name], masked=((top, top),)), F32)
        for one, top in zip(codes, (65535, 255), strict=True)
    )
    graph = call_for(
        lambda a, b: Graph([Expr("exp", F32, (a.traced() * -2.0 * b.traced(),))]), coded
    )
    contenders = {
        "the kernel": lambda: evaluate(
            graph, kappa.shape, "cuda", resident=True, chooser=tuned.chooser()
        ),
        "transmittance()": lambda: propagate.transmittance(*operands, backend="cuda"),
        "composed CuPy": lambda: composed(*codes),
        "cupy.fuse": lambda: fused(*codes),
        "device copy": lambda: target.data.copy_from_device_async(source.data, source.nbytes),
    }
    ours, _, by_hand, _, copy = race(contenders, kappa.size, rounds)
    verdict("share of the copy's bandwidth", copy / ours, at_least=0.85)
    verdict("speed against composed CuPy", by_hand / ours, at_least=3)
    few = [one[:1024] for one in operands]
    call = alternate({"call": lambda: propagate.transmittance(*few, backend="cuda")}, rounds)
    print(f"  transmittance() of 1,024 pixels, which is the cost of a call: {call['call']:.2g} s")


def host_to_host(pixels: int, rounds: int) -> None:
    print(f"{pixels:,} pixels from host memory and back, in chunks on {usable_cores()} threads")
    kappa, path = random_codes(pixels)
    chunk = Limits().chunk
    parts = [slice(start, start + chunk) for start in range(0, kappa.size, chunk)]
    operands = [(labelled(kappa[part]), labelled(path[part])) for part in parts]
    sizes = 3 * kappa.size, 4 * kappa.size
    pinned, device = (
        [make(size, "u1") for size in sizes] for make in (cupyx.empty_pinned, cupy.empty)
    )
    up, down = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    def transfers() -> None:
        device[0].set(pinned[0], up)
        device[1].get(down, out=pinned[1], blocking=False)

    with ThreadPoolExecutor(usable_cores()) as pool:

        def streamed(backend: str) -> Callable[[], Any]:
            return lambda: sum(
                pool.map(lambda x: propagate.transmittance(*x, backend=backend).size, operands)
            )

        contenders = {
            "cuda": streamed("cuda"),
            "cpu": streamed("cpu"),
            "transfers alone": transfers,
        }
        ours, _, limit = race(contenders, kappa.size, rounds)
    print(f"  share of the transfer limit: {limit / ours:.2f}")


def file_to_file(side: int, rounds: int) -> None:
    print(f"a scene of {side:,}² from file to file, as whole processes")
    with tempfile.TemporaryDirectory() as folder:
        scene = write_scene(Path(folder), side)
        jobs = {name: peers.Job(scene, scene / f"{name}.tif") for name in ("cuda", "cpu")}
        commands = {
            backend: peers.propagate(job, "--backend", backend, "--overwrite")[0]
            for backend, job in jobs.items()
        }
        seconds = alternate(
            {backend: partial(process_cost, words) for backend, words in commands.items()}, rounds
        )
        files.require_same_pixels(jobs["cuda"].output, jobs["cpu"].output)
    for backend, time in seconds.items():
        print(f"  {backend:<16} {time:9.3f} s, {seconds['cpu'] / time:6.2f} times the CPU's speed")


CASES: dict[str, Callable[[int, int], None]] = {
    "device": on_the_device,
    "host": lambda pixels, rounds: host_to_host(min(2**28, pixels), rounds),
    "calls": lambda pixels, rounds: whole_calls(min(4096, math.isqrt(pixels)), rounds),
    "radius_max": lambda pixels, rounds: pooling(min(2**22, pixels // 4), rounds),
    "scene": lambda pixels, rounds: file_to_file(min(files.SIDE, math.isqrt(pixels)), rounds),
}
"""Each gets the most pixels that it may use, and the number of rounds."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--pixels", type=int, default=0, help="by default, as many as fit well")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    availability.require()
    gpu = availability.gpus()[0]
    print(f"{gpu.name}, CuPy {availability.versions()}; {hardware()}; medians of {options.rounds}")
    for case in options.cases:
        CASES[case](options.pixels or min(2**31, gpu.memory // 40), options.rounds)


if __name__ == "__main__":
    main()
