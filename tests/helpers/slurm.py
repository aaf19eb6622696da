"""A one-node Slurm with its own munge key, ports and state, all on loopback."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

from tests.harness import PATIENCE, TRAIND, wait_for

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def free_ports():
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        return one.getsockname()[1], two.getsockname()[1]


class Slurm(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("SLURM_", "SBATCH_", "SRUN_"))
        }
        self.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        self.environment["PATH"] = f"{Path(TRAIND).parent}:{os.environ['PATH']}:/usr/sbin"

    def start(self):
        folder, (controller_port, node_port) = self.folder, free_ports()
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(
            CONFIG.format(
                folder=folder, host=host, controller_port=controller_port, node_port=node_port
            )
        )
        (folder / "state").mkdir()
        (folder / "spool").mkdir()
        folder.chmod(0o755)  # munged wants its socket within everyone's reach
        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        self._serve(
            "munged",
            "--foreground",
            f"--socket={folder}/munge.socket",
            *(f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")),
        )
        wait_for((folder / "munge.socket").exists, "munged", 30)
        self._serve("slurmctld", "-D")
        self._serve("slurmd", "-D")
        self.wait_for(lambda: self.run("sinfo", "-hN", "-p", "normal", "-o", "%T") == "idle")

    def run(self, *command, environment=(), cwd=None):
        done = subprocess.run(
            command,
            env=self.environment | dict(environment),
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def job(self, identifier):
        words = self.run("scontrol", "show", "job", identifier).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_for(self, condition):
        return wait_for(lambda: condition() or time.sleep(0.2), "Slurm")

    def wait_for_job(self, identifier, *states):
        return self.wait_for(lambda: (job := self.job(identifier))["JobState"] in states and job)

    def cancel_all(self):
        self.run("scancel", "--me")
        self.wait_for(lambda: not self.run("squeue", "--noheader"))

    def _serve(self, *command):
        process = self.enter_context(subprocess.Popen(command, env=self.environment))
        self.callback(process.terminate)
