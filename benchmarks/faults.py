"""Four processes train against the bucket emulator through random faults, to the same bits.

    python benchmarks/faults.py [--faults 30] [--seed 0]

Nothing helps them but launch/slurm.sbatch, under a stand-in for Slurm. The waits that a cluster
would have are shortened, to those in `WAITS`.
"""

import argparse
import json
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import machine
import psutil

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
from tests import toy  # noqa: E402
from tests.launch.bucket import Bucket, write_run  # noqa: E402

HOSTS, STEPS_BETWEEN_FAULTS, SAVE_EVERY = 4, 24, 12
WAITS = {
    "JAXPT_HEARTBEAT_SECONDS": "20",
    "JAXPT_LEASE_SECONDS": "12",
    "JAXPT_RESTART_SECONDS": "1",
    "JAXPT_RETRY_SECONDS": "20",
}
# As srun does, it kills the tasks that outlast the first by too long, and gives the highest status.
SRUN = f"""#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
export JAXPT_COORDINATOR=127.0.0.1:$((10000 + RANDOM % 10000)) JAXPT_PROCESSES={HOSTS}
for ((id = 0; id < {HOSTS}; id++)); do JAXPT_PROCESS_ID=$id "$@" & tasks+=($!); done
wait -n; highest=$?
(sleep 15; kill -KILL "${{tasks[@]}}") >/dev/null 2>&1 & timer=$!
for task in "${{tasks[@]}}"; do
  wait "$task" 2>/dev/null; status=$?
  [ $status = 127 ] || [ $status -le $highest ] || highest=$status
done
kill $timer 2>/dev/null; exit $highest
"""


class Job:
    """slurm.sbatch, run again whenever it asks to be requeued."""

    def __init__(self, bucket: Bucket, work: Path, *arguments: object):
        self.bucket, self.step, self.status, self.said = bucket, 0, None, []
        self._thread = threading.Thread(target=self._run, args=(work, arguments))
        self._thread.start()

    def _run(self, work: Path, arguments: tuple) -> None:
        path = f"{work / 'bin'}:{Path(sys.executable).parent}:/usr/bin:/bin"
        script = [
            "bash",
            "-c",
            'exec bash "$@" 2>&1',
            "-",
            ROOT / "launch/slurm.sbatch",
            *arguments,
        ]
        for requeues in range(1000):
            variables = {"SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": str(requeues), "PATH": path}
            self.script = self.bucket.start(*script, **WAITS, **variables)
            for line in self.script.stdout:
                self.said.append(line)
                if found := re.match(r"step (\d+)/", line):
                    self.step = int(found[1])
                elif re.match(
                    r"slurm|Contin|Lost|Cloud|Could|Step|Unexp|Waiting|host|The run", line
                ):
                    print(f"    {line[:170].rstrip()}", file=sys.stderr)
            if self.script.wait() != 143:
                break
        self.status = self.script.returncode

    def trainers(self) -> list[psutil.Process]:
        children = psutil.Process(self.script.pid).children(recursive=True)
        return [child for child in children if "JAXPT_PROCESS_ID" in child.environ()]

    def wait_until(self, condition) -> None:
        while not condition():
            assert self.status is None, f"the job ended with status {self.status}"
            time.sleep(0.005)

    def finish(self) -> None:
        self._thread.join()
        assert self.status == 0, f"the job ended with status {self.status}"


def errors(job: Job, rng: random.Random) -> None:
    """A third of the bursts outlast the retries."""
    job.bucket.fail(seconds := rng.choice([3, 10, 35]))
    time.sleep(seconds)


def slow_replies(job: Job, rng: random.Random) -> None:
    job.bucket.fail(10, status=None, delay=rng.uniform(0.5, 3))
    time.sleep(10)


def kill(job: Job, rng: random.Random) -> None:
    rng.choice(job.trainers()).kill()


def freeze(job: Job, rng: random.Random) -> None:
    rng.choice(job.trainers()).suspend()


def pre_emption_in_a_save(job: Job, rng: random.Random) -> None:
    """The warning comes, and the machines go before the save can end."""
    trainers, saving = job.trainers(), r"^POST .*checkpoints/\d+/ocdbt"
    job.bucket.requests()
    job.wait_until(lambda: re.search(saving, "\n".join(job.bucket.requests()), re.MULTILINE))
    for number in (signal.SIGTERM, signal.SIGKILL):
        for trainer in trainers:
            with suppress(psutil.NoSuchProcess):
                trainer.send_signal(number)
        time.sleep(rng.uniform(0, 0.2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(machine.describe("jax", "orbax-checkpoint", "gcsfs"))
    rng, kinds = random.Random(options.seed), [errors, slow_replies, kill, freeze]
    faults = ([*kinds, pre_emption_in_a_save] * options.faults)[: options.faults]
    rng.shuffle(faults)
    steps = STEPS_BETWEEN_FAULTS * (options.faults + 3)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        bucket = Bucket(work)
        try:
            compare(bucket, work, steps, faults, rng)
        finally:
            for child in psutil.Process().children(recursive=True):
                child.kill()


def compare(bucket: Bucket, work: Path, steps: int, faults: list, rng: random.Random) -> None:
    (work / "bin").mkdir()
    for name, script in {"srun": SRUN, "scontrol": "#!/bin/sh\n"}.items():
        (work / "bin" / name).write_text(script)
        (work / "bin" / name).chmod(0o755)
    config, text = write_run(work)
    bucket.call("put_file", text, "bucket/text/sums.txt")
    keys = [config, f"train.steps={steps}", f"checkpoint.every={SAVE_EVERY}", "eval.every=100"]
    keys += ["watchdog.step_minutes=1", "model.dropout=0.1"]

    started = time.perf_counter()
    Job(bucket, work, *keys, "run_dir=gs://bucket/unbroken").finish()
    unbroken, started = time.perf_counter() - started, time.perf_counter()
    job = Job(bucket, work, *keys, "run_dir=gs://bucket/broken")
    for number, fault in enumerate(faults):
        due = max(job.step + 5, STEPS_BETWEEN_FAULTS * number + rng.randrange(STEPS_BETWEEN_FAULTS))
        job.wait_until(lambda due=due: job.step >= due)
        print(f"step {job.step}: {fault.__name__}", file=sys.stderr)
        fault(job, rng)
    job.finish()
    broken = time.perf_counter() - started

    for name in ("unbroken", "broken"):
        script = "import gcsfs, sys; gcsfs.core.GCSFileSystem().get(*sys.argv[1:], recursive=True)"
        bucket.run(sys.executable, "-c", script, f"bucket/{name}/", f"{work / name}/")
    toy.assert_identical(work / "broken", work / "unbroken")
    assert not list(work.glob("broken/checkpoints/damaged-*")) and "damaged" not in "".join(
        job.said
    )
    lines = map(json.loads, (work / "broken/metrics.jsonl").read_text().splitlines())
    useful = steps * median(4 * 32 / line["tokens_per_second"] for line in lines)
    starts = (work / "broken/log.txt").read_text().count("host 0: start at step")
    print(", ".join(f"{n} × {fault.__name__}" for fault, n in Counter(faults).items()))
    print(f"{steps:,} steps in {starts} starts: the same metrics and bits, and nothing set aside.")
    print(f"{broken:.0f} s, against {unbroken:.0f} s unbroken.")
    print(f"Useful steps took {useful:.0f} s, or {useful / broken:.0%}.")


if __name__ == "__main__":
    main()
