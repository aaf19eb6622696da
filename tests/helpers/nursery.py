"""Starts traind's processes with their imports done, by a fork where there would be an exec.

A start of `traind run` spends seconds on importing torch and a fraction of one on all else, and
the tests start hundreds. A nursery is a process that has done the imports and nothing more.
`Popen` asks it for a copy, which runs the command's real entry point. The copy is a child of the
caller, with the descriptors, environment, signal mask and network that an exec would have given it.

It differs from a fresh process in that torch is loaded even in the daemon, strings hash alike in
all, and start-up takes no time. Tests of such things set `Project.cold`, and `pytest --cold` does
without nurseries altogether.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import inspect
import io
import os
import pickle
import resource
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

TRAIND = str(Path(sys.executable).with_name("traind"))

EXTRAS = ("scipy.signal", "transformers.modeling_utils", "transformers.models.auto.modeling_auto")
"""Most of what Lightning and torchmetrics import. They themselves read `RANK` on import."""

_FORK_SERVER = "traind.worker.forkserver"
_PRELOADED = (
    *("traind.cli.app", "traind.cli.running", "traind.cli.remote", "traind.cli.stored"),
    *("traind.worker.launcher", "traind.worker.writer", "traind.trainer.main", "torch._dynamo"),
    "traind.integrations.script",
    *("pydantic.v1", "uvicorn.protocols.http.auto", "uvicorn.lifespan.off"),
)
_READ_AT_START = ("PYTHON", "LD_", "TMPDIR", "TORCH_", "OMP_", "MKL_", "HF_")
_NO_TAG = "0" * 32
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_NETWORK = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None)
_RealPopen = subprocess.Popen


@dataclass
class Request:
    command: list[str]
    environment: dict[str, str]
    folder: str
    descriptors: dict[int, int]
    """The caller's descriptor for each of the child's."""
    new_session: bool
    process_group: int
    blocked_signals: set[int]
    file_limit: tuple[int, int]


class Nursery:
    """The caller's end. The process ends when this end is closed."""

    def __init__(self, link, environment):
        self._link, self._environment, self._lock = link, environment, threading.Lock()

    def can_run(self, command, environment):
        def read_at_start(variables):
            found = {name: variables[name] for name in variables if name.startswith(_READ_AT_START)}
            return {"PYTHONHASHSEED": "0"} | found | {"PYTHONPATH": None}

        is_alike = read_at_start(environment) == read_at_start(self._environment)
        return is_alike and _entry_point(command) is not None

    def run(self, request):
        """Returns the pid. The process is born an orphan, and this one adopts it."""
        with self._lock, _adopting_orphans(), Path(_NETWORK).open("rb") as network:
            sent = [network.fileno(), *request.descriptors.values()]
            socket.send_fds(self._link, [pickle.dumps(vars(request))], sent)
            pid = self._link.recv(32)
        assert pid, "the nursery has died"
        return int(pid)


class Nurseries:
    """One for each set of further imports, started when it is first needed."""

    def __init__(self):
        self._environment, self._started, self._ends = None, {}, contextlib.ExitStack()

    @contextlib.contextmanager
    def opened(self):
        self._environment = dict(os.environ)
        with self._ends:
            yield
        self._environment, self._started = None, {}

    def get(self, modules):
        """Returns `None` unless they have been opened."""
        if self._environment is not None and modules not in self._started:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                process = _RealPopen(
                    [sys.executable, "-P", __file__, str(theirs.fileno()), *modules],
                    env=self._environment | {"PYTHONHASHSEED": "0", "TOY_TAG": _NO_TAG},
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._ends.callback(process.wait)
            self._started[modules] = Nursery(self._ends.enter_context(ours), self._environment)
        return self._started.get(modules)


nurseries = Nurseries()


class Popen(_RealPopen):
    """It execs as usual whatever `nursery` cannot run."""

    nursery = None

    def __init__(self, *arguments, nursery=None, **options):
        self.nursery = nursery or self.nursery
        super().__init__(*arguments, **options)

    def _execute_child(self, *arguments):
        call = inspect.signature(super()._execute_child).bind(*arguments).arguments
        command = list(map(str, call["args"]))
        environment = dict(os.environ if call["env"] is None else call["env"])
        if call["preexec_fn"] or not (self.nursery and self.nursery.can_run(command, environment)):
            return super()._execute_child(*arguments)
        streams = enumerate(call[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        descriptors = {number: number if given == -1 else given for number, given in streams}
        request = Request(
            command,
            environment,
            str(Path(call["cwd"] or ".").absolute()),
            descriptors | {number: number for number in call["pass_fds"]},
            call["start_new_session"],
            call["process_group"],
            signal.pthread_sigmask(signal.SIG_BLOCK, []),
            resource.getrlimit(resource.RLIMIT_NOFILE),
        )
        self.pid, self._child_created = self.nursery.run(request), True
        ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(call[name] for name in ends))


def _entry_point(command):
    """The module and its `sys.argv`, if the command runs one of traind's."""
    if command[0] == TRAIND:
        return "traind", command
    words = [word for word in command[:4] if word not in ("-P", "-u")] + command[4:]
    if words[:2] == [sys.executable, "-m"] and words[2].startswith("traind."):
        return words[2], words[2:]
    return None


@contextlib.contextmanager
def _adopting_orphans():
    before = ctypes.c_int()
    _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def _serve(link, environment):
    """Fork for each request. `environment` is what the caller had when it made this nursery."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while (received := socket.recv_fds(link, 1 << 20, 64))[0]:
        request, (network, *descriptors) = Request(**pickle.loads(received[0])), received[1]
        ours, theirs = socket.socketpair()
        if (middle := os.fork()) == 0:
            if os.fork() != 0:
                os._exit(0)
            link.close()
            ours.close()
            _live(request, environment, network, descriptors, theirs)
        theirs.close()
        for descriptor in (network, *descriptors):
            os.close(descriptor)
        with ours:
            pid = ours.recv(32)
            os.waitpid(middle, 0)
        link.send(pid)
    os._exit(0)


def _live(request, environment, network, descriptors, midwife):
    code = 1
    try:
        if request.new_session:
            os.setsid()
        if request.process_group >= 0:
            os.setpgid(0, request.process_group)
        if os.fstat(network).st_ino != Path(_NETWORK).stat().st_ino:
            assert _libc.setns(network, 0) == 0
        os.close(network)
        _take_environment(request.environment, environment)
        with midwife:
            midwife.send(b"%d" % os.getpid())
            midwife.recv(1)  # it is closed once the caller has become the parent
        resource.setrlimit(resource.RLIMIT_NOFILE, request.file_limit)
        _take_descriptors(request.descriptors, descriptors)
        _open_streams("-u" in request.command[:4] or os.environ.get("PYTHONUNBUFFERED"))
        os.chdir(request.folder)
        module, sys.argv = _entry_point(request.command)
        if module != _FORK_SERVER:
            _fork_own_nursery()
        _forget_the_start()
        signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)
        code = _run(module)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


def _take_environment(wanted, before):
    """What the imports have set stays."""
    # `Project.processes` reads /proc, which shows the memory of the first environment.
    ctypes.memmove(_first_tag, wanted.get("TOY_TAG", _NO_TAG).encode().ljust(32), len(_NO_TAG))
    for name in before.keys() - wanted.keys():
        os.environ.pop(name, None)
    os.environ.update(wanted.items() - before.items())
    paths = wanted.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = added = [path for path in paths if path and path not in sys.path]
    if any(Path(path, "sitecustomize.py").exists() for path in added):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")


def _take_descriptors(numbers, received):
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _open_streams(unbuffered):
    """The old ones have made up their minds about other files."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        file = open(number, "wb", 0 if unbuffered else -1, closefd=False)  # noqa: SIM115
        by_line = number == 2 or file.isatty()
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, bool(unbuffered))
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _fork_own_nursery():
    """Only a descendant can be adopted. Later this process will have threads, so it forks now."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    environment = dict(os.environ)
    if os.fork() == 0:
        try:
            ours.close()
            _serve(theirs, environment)
        finally:
            os._exit(1)
    theirs.close()
    Popen.nursery, subprocess.Popen = Nursery(ours, environment), Popen


def _forget_the_start():
    """Generators that nobody seeds must differ between processes, or a resume is exact by luck."""
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    sys.modules["traind.daemon.notices"]._STARTED = time.time()


def _run(module):
    warnings.filterwarnings("ignore", ".* found in sys.modules after import", RuntimeWarning)
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        return ending.code or 0
    finally:
        atexit._run_exitfuncs()
    return 0


if __name__ == "__main__":
    _libc.getenv.restype = ctypes.c_void_p
    _first_tag = _libc.getenv(b"TOY_TAG")
    del os.environ["PYTHONHASHSEED"]
    first_environment = dict(os.environ)
    gc.disable()
    for preloaded in (*_PRELOADED, *sys.argv[2:]):
        importlib.import_module(preloaded)
    gc.freeze()
    gc.enable()
    _serve(socket.socket(fileno=int(sys.argv[1])), first_environment)
