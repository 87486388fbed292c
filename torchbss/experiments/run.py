"""One job of a sweep: load, mix, separate and score the scenes of its shard that have no row yet."""

import itertools
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from torchbss.core.devices import card_memory, choose_device
from torchbss.experiments import store
from torchbss.experiments.config import Sweep
from torchbss.experiments.evaluation import Scorer
from torchbss.experiments.loading import prepared, signals_end_the_job
from torchbss.experiments.overrides import describe
from torchbss.experiments.scenes import Supply
from torchbss.kernels import first_call

log = logging.getLogger(__name__)
Record = dict[str, Any]
DATASET_BATCH, LARGEST_BATCH = 32, 256
BYTES_A_SAMPLE = 600  # of one channel: twice what the default needs


@contextmanager
def claim_device(name: str, locks: Path) -> Iterator[torch.device]:
    """The device to use. Of several GPUs, `auto` waits for one that no other job of this run holds."""
    device = choose_device(None if name == "auto" else name)
    if name != "auto" or device.type != "cuda" or (n_gpus := torch.cuda.device_count()) < 2:
        yield device
        return
    for index in itertools.cycle(range(n_gpus)):
        try:
            held = FileLock(locks / f"gpu-{torch.cuda.get_device_properties(index).uuid}").acquire(timeout=0.05)
        except Timeout:
            continue
        with held, torch.cuda.device(index):
            yield torch.device("cuda", index)
        return


def _inputs(sweep: Sweep, supply: Supply, indices: list[int]) -> list[tuple[int, Any]]:
    """What each scene is made of, or the reason why it cannot be made."""
    items: list[tuple[int, Any]] = []
    for index in indices:
        try:
            items.append((index, sweep.inputs(index, supply)))
        except Exception as error:
            items.append((index, describe(error)))
    return items


class Evaluator:
    """Turns inputs into records: a row's values, or a `reason`."""

    def __init__(self, sweep: Sweep, device: torch.device) -> None:
        self.sweep, self.device, self.supply = sweep, device, sweep.supply_for(device)
        if sweep.trials is None:
            self.method, self.scorer = sweep.load_method(device), Scorer(sweep.metrics, sweep.recogniser, device)
        self.is_cold = "time" in sweep.metrics
        self.seconds: dict[str, float] = defaultdict(float)
        self.clock = time.perf_counter()

    def __call__(self, items: list[tuple[int, Any]]) -> list[Record]:
        self._lap("load")
        records = [{"scene": index, "reason": inputs} for index, inputs in items if isinstance(inputs, str)]
        records += self._isolating_failures([item for item in items if not isinstance(item[1], str)])
        times = {f"{stage}_seconds": self.seconds.pop(stage, 0) / len(items) for stage in store.STAGES}
        return [record | times for record in records]

    def from_scratch(self, indices: list[int]) -> list[Record]:
        return self(_inputs(self.sweep, self.supply, indices))

    def _isolating_failures(self, items: list[tuple[int, Any]]) -> list[Record]:
        """Halve a batch that raises, until one scene is to blame. This also finds a size that fits in memory."""
        if not items:
            return []
        try:
            evaluate = self._rooms if self.sweep.trials is None else self._trials
            with torch.no_grad():
                records = evaluate([inputs for _, inputs in items])
            return [{"scene": index} | record for (index, _), record in zip(items, records, strict=True)]
        except Exception as error:
            if len(items) == 1:
                return [{"scene": items[0][0], "reason": describe(error)}]
        return self._isolating_failures(items[: len(items) // 2]) + self._isolating_failures(items[len(items) // 2 :])

    def _lap(self, stage: str) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        before, self.clock = self.clock, time.perf_counter()
        self.seconds[stage] += self.clock - before
        return self.clock - before

    def _rooms(self, inputs: list[Any]) -> list[Record]:
        records = []
        for batch in self.sweep.batches(inputs, self.device, self.supply):
            if self.is_cold:  # a first call compiles and loads, which is not the method's time
                self.sweep.separate(self.method, batch)
                self.is_cold = False
            self._lap("mix")
            estimates = self.sweep.separate(self.method, batch)
            records += self.scorer(estimates, batch, self._lap("separate"))
            self._lap("score")
        return records

    def _trials(self, inputs: list[Any]) -> list[Record]:
        assert self.sweep.trials is not None
        curves = self.sweep.trials.curves(inputs, self.device, **self.sweep.method.keywords()).tolist()
        self._lap("separate")
        return [{"ici": curve[-1], "ici_curve": curve} for curve in curves]


def _runs_in_workers(device: torch.device) -> bool:
    return device.type == "cpu"


def _filling(sweep: Sweep, device: torch.device) -> int:
    """Scenes enough to keep a GPU busy, if it has the memory. The lengths of a dataset's are not known ahead."""
    if sweep.dataset.path is not None:
        return DATASET_BATCH
    samples = max(sweep.array.count(sweep.n_sources), sweep.n_sources) * sweep.n_samples
    return max(min(card_memory(device) // (BYTES_A_SAMPLE * samples), LARGEST_BATCH), 1)


def _evaluated(sweep: Sweep, indices: np.ndarray, device: torch.device) -> Iterator[list[Record]]:
    """Records, a batch at a time. For a GPU the workers only prepare inputs; on a CPU each takes whole batches on one
    thread, which scales far better than threads inside small operations.
    """
    on_cpu, threads, evaluate = _runs_in_workers(device), torch.get_num_threads(), Evaluator(sweep, device)
    batch_size = sweep.batch_size or (25 if sweep.trials else 2 if on_cpu else _filling(sweep, device))
    batches = [indices[start : start + batch_size].tolist() for start in range(0, len(indices), batch_size)]
    if on_cpu:  # a first batch here loads the libraries and compiles the kernels once, for the workers to inherit
        yield evaluate.from_scratch(batches.pop(0))
    workers = sweep.workers
    if workers is None:
        workers = min(threads, len(batches))
        # Methods that share the cores would time each other.
        workers = 0 if on_cpu and (workers == 1 or "time" in sweep.metrics) else workers
    if on_cpu:
        yield from prepared(evaluate.from_scratch, batches, workers)
    else:
        yield from map(evaluate, prepared(partial(_inputs, sweep, evaluate.supply), batches, workers))


def run_job(sweep: Sweep) -> None:
    """Finish one shard of one cell. Failures are stored, not raised, so that the other jobs go on."""
    first_call.forgo()
    run, identity = sweep.run, sweep.identity()
    writer, stop = store.Writer(run, identity), run / "stop"
    if not (run / "cells" / f"{writer.cell}.json").exists():  # the code or the audio changed while this job waited
        sweep.register(identity)
    # A job that outlived a killed sweep, as Slurm's do, may still be at this shard.
    with signals_end_the_job(), FileLock(run / "locks" / f"{writer.cell}-{sweep.shard}-of-{sweep.shards}"):
        mine = np.arange(sweep.shard, sweep.count, sweep.shards)
        todo = np.setdiff1d(mine, list(writer.done()))
        if not todo.size or stop.exists():
            return
        progress = tqdm(desc=sweep.method.title, total=len(mine), initial=len(mine) - len(todo), unit="scene")
        with progress, claim_device(sweep.device, run / "locks") as device:
            constant = {"method": sweep.method.title, "device": str(device)}
            constant |= {"config": json.dumps(identity), "versions": json.dumps(store.versions())}
            unsaved: list[Record] = []

            def save() -> None:
                writer.add([record | constant for record in unsaved])
                unsaved.clear()

            failed = False
            started = due = time.monotonic()
            try:
                for records in _evaluated(sweep, todo, device):
                    unsaved += records
                    progress.update(len(records))
                    if not failed and (failed := any("reason" in record for record in records)):
                        first = next(record for record in records if "reason" in record)
                        log.error("%s, scene %d: %s", sweep.method.title, first["scene"], first["reason"])
                        if sweep.stop_on_failure:
                            stop.touch()
                    if stop.exists():
                        break
                    # A kill loses a tenth of the work at most, and a long job writes one file a minute.
                    if (now := time.monotonic()) >= due:
                        save()
                        due = now + min(60, (now - started) / 10)
            finally:
                save()
