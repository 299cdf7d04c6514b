"""One workload on one runtime, in a process of its own. It prints its figures as JSON.

python -m benchmarks.measure MODULE VARIANT '{"runs": 30, "turns": 10}'

The keys are those of `Scene`, and: `runs`; `together`, to make them all at once; `cold`, to time
the import and the building of the agent in place of the Runs.
"""

import asyncio
import json
import sys
import tempfile
import time
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from benchmarks.scene import Scene


def peak_mib() -> float:
    """The peak memory of this process. `ru_maxrss` would start from the parent's peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


async def measure(module: str, variant: str, scene: Scene, runs: int, together: bool, cold: bool):
    began, cpu = time.perf_counter(), time.process_time()
    async with import_module(f"benchmarks.systems.{module}").start(scene, variant) as run:
        if cold:
            wall_s, cpu_s = time.perf_counter() - began, time.process_time()
            return {"wall_s": wall_s, "cpu_s": cpu_s, "own_cpu_s": cpu_s - cpu}
        # A short Run first, so that nothing that loads on first use is timed.
        size = scene.turns, scene.deltas
        scene.turns, scene.deltas = min(scene.turns, 2), min(scene.deltas, 100)
        await run()
        (scene.turns, scene.deltas), scene.marks, scene.looks = size, [], 0

        began, cpu = time.perf_counter(), time.process_time()
        if together:
            answers = await asyncio.gather(*(run() for _ in range(runs)))
        else:
            answers = [await run() for _ in range(runs)]
        figures = {"wall_s": time.perf_counter() - began, "cpu_s": time.process_time() - cpu}

    expected = "".join(scene.chunks).strip()
    assert [answer.strip() for answer in answers] == [expected] * runs, answers[0][:200]
    assert scene.looks == runs * scene.turns, scene.looks
    assert scene.base_url or len(scene.marks) == runs * (scene.turns + 1), len(scene.marks)
    if runs == 1 and scene.turns >= 100:
        gaps = [later - earlier for earlier, later in pairwise(scene.marks)]
        figures["late_over_early"] = fmean(gaps[-50:]) / fmean(gaps[:50])
    files = [path for path in scene.folder.rglob("*") if path.is_file()]
    return figures | {"file_mb": sum(path.stat().st_size for path in files) / 1e6}


def main(module: str, variant: str, workload: str) -> None:
    options = json.loads(workload)
    manner = options.pop("runs", 1), options.pop("together", False), options.pop("cold", False)
    with tempfile.TemporaryDirectory() as folder:
        figures = asyncio.run(measure(module, variant, Scene(Path(folder), **options), *manner))
    print(json.dumps(figures | {"peak_mib": peak_mib()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
