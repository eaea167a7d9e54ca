"""Debian's Slurm, with two nodes that each have two made-up GPUs."""

import os
import re
import sys
import time
from pathlib import Path

import psutil

from tests.commands import PEERS, ROOT, environment, require
from tests.launch.daemons import Daemons

# The nodes are named by addresses, since JAX takes the first one's name for the coordinator's.
# A requeued job waits for cred_expire seconds.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
PluginDir={plugins}
PlugStackConfig=/dev/null
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=127.0.0.1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=16 Gres=gpu:2
NodeName=127.0.0.2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=16 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm(Daemons):
    def __init__(self, folder):
        usr = require(PEERS / "slurm/usr").resolve()
        [plugins] = usr.glob("lib/*/slurm-wlm")
        (folder / "slurm.conf").write_text(CONFIG.format(plugins=plugins, folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        env = environment(
            SLURM_CONF=str(folder / "slurm.conf"),
            LD_LIBRARY_PATH=f"{plugins}:{plugins.parent}",
            PATH=f"{usr}/bin:{usr}/sbin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        )
        node = f"slurmd -D -d {usr}/sbin/slurmstepd -N"
        super().__init__(folder, f"slurmctld -D & {node} 127.0.0.1 & {node} 127.0.0.2 &", env)
        registered = ("sinfo", "--Node", "--noheader", "--format=%v")  # Else the version is N/A.
        self.wait_for(lambda: len(re.findall(r"(?m)^\d", self.attempt(*registered).stdout)) == 2)

    def submit(self, *arguments, options=(), **variables):
        """Returns the id of a job of `launch/slurm.sbatch`."""
        script = ROOT / "launch/slurm.sbatch"
        return self.run("sbatch", "--parsable", *options, script, *arguments, **variables).strip()

    def output(self, job):
        file = self.folder / f"slurm-{job}.out"
        return file.read_text() if file.exists() else ""

    def see(self, job, text, times=1):
        self.wait_for(lambda: self.output(job).count(text) >= times)

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def trainers(self):
        ours = psutil.Process(self._process.pid).children(recursive=True)
        return [each for each in ours if "train" in each.cmdline() and each.name() != "srun"]

    def wait_until(self, job, *states):
        """What Slurm says of the job, once it is in one of these states or has ended."""
        states += ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        self.wait_for(lambda: time.sleep(0.3) or self.show(job)["JobState"] in states)
        return self.show(job)
