"""Training on two nodes, which are network namespaces of this machine, from shards in S3.

python scripts/benchmarks/nodes.py CLASS_FOLDERS [--weed PROGRAM] [key=value ...]

It needs Linux, root, `ip` from iproute2, the extra `s3`, and SeaweedFS's `weed`, which conda-forge
has as `seaweedfs`. The namespaces are joined by veth, and have no route to anything else. The S3
server runs in the first. Each node has its own caches, and starts under DeepSpeed's launcher.
The settings change the training, as in `deepspeed=zero3`. The status is 1 if a check fails.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from measuring import naming_table, overridden

from mmicl.training.damage import read_log
from mmicl.training.job import METRICS

ROOT = Path(__file__).parents[2]
ADDRESSES = ("10.231.0.1", "10.231.0.2")
LINK, S3_PORT, SHARDS = "veth0", 8333, "s3://mmicl/episodes"
S3_ADDRESS = ADDRESSES[0], S3_PORT
PHOTOGRAPHS, STEPS, SAVE_EVERY, KILL_AFTER = 200, 60, 10, 23
PATIENCE_SECONDS = 300
TOLERANCE = 1e-4
"""How far a loss may differ, as a share of it, when the number of ranks has changed."""


class CheckError(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckError(otherwise)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        require(time.monotonic() < deadline, f"Gave up waiting for {what}.")
        time.sleep(0.02)


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


@contextmanager
def namespaces() -> Iterator[list[str]]:
    names = [f"mmicl-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", LINK, "type", "veth", "peer", LINK, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            for link in ("lo", LINK):
                ip("-n", name, "link", "set", link, "up")
        yield names


@dataclass(frozen=True)
class Program:
    process: subprocess.Popen[bytes]
    log: Path

    def kill(self) -> None:
        """With all that it started."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ends(self, status: int, saying: str = "") -> None:
        wait_until(lambda: self.process.poll() is not None, f"the end of {self.log.stem}")
        said, ended = self.log.read_text(), self.process.returncode
        is_right = ended == status and saying in said and "Traceback" not in said
        require(is_right, f"{self.log.stem} ended with status {ended}:\n{said[-3000:]}")


class Cluster:
    def __init__(self, work: Path, settings: Sequence[str], stack: ExitStack) -> None:
        self.work, self._settings, self._stack = work, settings, stack
        self.names = stack.enter_context(namespaces())
        self._port = 29500

    def start(self, node: int, title: str, words: Sequence[object], **variables: str) -> Program:
        env = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "GLOO_"))}
        env |= {
            "MMICL_CACHE": str(self.work / f"cache{node}"),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "DS_ACCELERATOR": "cpu",
            "AWS_ENDPOINT_URL": f"http://{ADDRESSES[0]}:{S3_PORT}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "*",
        }
        with (log := self.work / f"{title}-node{node}.log").open("wb") as stream:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self.names[node], *map(str, words)],
                cwd=ROOT,
                env=env | variables,
                stdout=stream,
                stderr=stream,
                start_new_session=True,
            )
        self._stack.callback((program := Program(process, log)).kill)
        return program

    def mmicl(self, title: str, *words: object, **variables: str) -> None:
        self.start(0, title, [sys.executable, "-m", "mmicl.cli", *words], **variables).ends(0)

    def serve_s3(self, weed: str) -> None:
        (store := self.work / "s3").mkdir()
        words = [weed, "server", f"-dir={store}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        words += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
        words += ["-s3", f"-s3.ip.bind={ADDRESSES[0]}", f"-s3.port={S3_PORT}"]
        words += ["-s3.port.iceberg=0", f"-s3.localSocket={store}/s3.sock"]
        server = self.start(0, "s3", [*words, f"-filer.localSocket={store}/filer.sock"])
        knock = [sys.executable, "-c", f"import socket; socket.create_connection({S3_ADDRESS})"]

        def answers() -> bool:
            require(server.process.poll() is None, server.log.read_text()[-3000:])
            time.sleep(1)
            return self.start(1, "knock", knock).process.wait() == 0

        wait_until(answers, "the S3 server")

    def training(self, data: object, out: Path) -> list[object]:
        words = [f"data={data}", f"out={out}", f"steps={STEPS}", f"save_every={SAVE_EVERY}"]
        words += ["precision=fp32", "log_to=[]"]
        return ["--config", "tiny-stage2", *overridden(words, self._settings)]

    def train(
        self, out: Path, started: Sequence[int] = (0, 1), nodes: int = 2, **variables: str
    ) -> list[Program]:
        """The same command on each node that is `started`, of a job of so many `nodes`."""
        hosts = self.work / "hosts"
        hosts.write_text("".join(f"{address} slots=1\n" for address in ADDRESSES[:nodes]))
        self._port += 1
        words: list[object] = [Path(sys.executable).with_name("deepspeed"), "--no_ssh"]
        words += [f"--hostfile={hosts}", f"--master_addr={ADDRESSES[0]}"]
        words += [f"--master_port={self._port}"]
        script = ["train.py", *self.training(SHARDS, out)]
        return [
            self.start(node, out.name, [*words, f"--node_rank={node}", *script], **variables)
            for node in started
        ]


def losses(out: Path) -> list[float]:
    return [step["loss"] for step in read_log(out / METRICS)]


def compare(out: Path, reference: Path, tolerance: float = 0) -> str:
    require(len(losses(out)) == STEPS, f"{out.name} has {len(losses(out))} of {STEPS} steps.")
    gap = max(abs(a - b) / b for a, b in zip(losses(out), losses(reference), strict=True))
    require(gap <= tolerance, f"The losses of {out.name} differ by {gap:.1e}.")
    return f"{STEPS} losses within {gap:.1e} of two local ranks'"


def interrupted(cluster: Cluster, out: Path, **variables: str) -> list[Program]:
    """Both nodes, once they are some steps past a checkpoint."""
    nodes = cluster.train(out, (0, 1), 2, **variables)
    wait_until(lambda: len(losses(out)) >= KILL_AFTER, f"step {KILL_AFTER}")
    return nodes


def checks(cluster: Cluster, folders: Path) -> Iterator[str]:
    """What each check has shown, as it passes."""
    work, table = cluster.work, naming_table(folders, PHOTOGRAPHS, cluster.work)
    for out in (work / "episodes", SHARDS):
        sizes = "shots=0,2,4", "shard_episodes=50", "shard_megabytes=0.5", "workers=1"
        cluster.mmicl("build", "build", table, "--out", out, *sizes, MMICL_CACHE=str(work / "own"))
    local = work / "local"
    words = cluster.training(work / "episodes", local)
    cluster.mmicl("local", "train", "--ranks", 2, *words, MMICL_CACHE=str(work / "own"))

    for node in cluster.train(work / "whole"):
        node.ends(0)
    cached = [sum(p.is_file() for p in work.glob(f"cache{n}/features/**/*")) for n in range(2)]
    require(all(cached), "A node has no features in its own cache.")
    yield f"Two nodes: {compare(work / 'whole', local)}. Their caches hold {cached} files."

    first, second = interrupted(cluster, work / "killed")
    second.kill()
    began = time.monotonic()
    first.ends(1, "Another rank has stopped")
    yield f"A node is killed: the other ends with a message in {time.monotonic() - began:.0f} s."

    shutil.copytree(work / "killed", work / "alone")
    first, second = cluster.train(work / "killed")
    first.ends(0, "Resuming after step")
    second.ends(0)
    yield f"Resumed on two nodes: {compare(work / 'killed', local)}."
    cluster.train(work / "alone", [0], nodes=1)[0].ends(0, "Resuming after step")
    yield f"Resumed on one node: {compare(work / 'alone', local, TOLERANCE)}."

    for present, absent in ((0, 1), (1, 0)):
        (node,) = cluster.train(work / "absent", [present], MMICL_JOIN_SECONDS="5")
        node.ends(1, f"Rank {absent} has not joined")
        yield f"Node {absent} never joins: the other ends with a message."

    first, second = interrupted(cluster, work / "cut", DEEPSPEED_TIMEOUT="1")
    ip("-n", cluster.names[1], "address", "flush", "dev", LINK)
    second.kill()
    began = time.monotonic()
    first.ends(1, "Another rank has stopped")
    yield (
        "A node falls silent: with DEEPSPEED_TIMEOUT=1, the other ends with a message in "
        f"{time.monotonic() - began:.0f} s."
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--weed", default="weed")
    given = parser.parse_intermixed_args()
    needs: dict[str, object] = {"root": os.geteuid() == 0, "the extra s3": find_spec("s3fs")}
    needs |= {program: shutil.which(program) for program in ("ip", given.weed)}
    if lacking := [name for name, present in needs.items() if not present]:
        parser.error(f"it needs {' and '.join(lacking)}. See --help.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        try:
            cluster = Cluster(Path(work), given.overrides, stack)
            cluster.serve_s3(str(Path(str(shutil.which(given.weed))).absolute()))
            for shown in checks(cluster, given.data):
                print(shown, flush=True)
        except CheckError as error:
            print(f"FAILED: {error}")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
