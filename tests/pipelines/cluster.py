"""A real `dask scheduler` and real `dask worker` processes, on loopback."""

import json
import subprocess
from pathlib import Path

import distributed

from tests.support import start, wait_for

_LOOPBACK = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Cluster:
    def __init__(self, folder):
        self.folder, self.file = Path(folder), Path(folder) / "scheduler.json"
        self.workers = {}
        options = f"{_LOOPBACK} --port 0"
        self.scheduler = start(
            f"scheduler {options} --scheduler-file {self.file}", "dask", cwd=folder, **_QUIET
        )
        try:
            wait_for(lambda: self.file.exists() and self.file.read_text().endswith("}"))
            self.address = json.loads(self.file.read_text())["address"]
            self.client = distributed.Client(self.address, set_as_default=False)
        except BaseException:
            self.scheduler.kill()
            raise

    def add_workers(self, *names, module="dask", env=None):
        options = f"{_LOOPBACK} --nthreads 1 --no-nanny --local-directory {self.folder}"
        for name in names:
            with open(self.folder / f"{name}.log", "w") as log:
                self.workers[name] = start(
                    f"worker {self.address} {options} --name {name}",
                    module,
                    {"CUDA_VISIBLE_DEVICES": ""} if env is None else env,
                    cwd=self.folder,
                    stdout=log,
                )
        self._settle()

    def kill_worker(self, name):
        process = self.workers.pop(name)
        process.kill()
        process.wait()
        self._settle()

    def _settle(self):
        wait_for(lambda: len(self.client.nthreads()) == len(self.workers))

    def logs(self):
        return "".join(path.read_text() for path in self.folder.glob("*.log"))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        try:
            self.client.close(timeout=5)
        finally:
            for process in (*self.workers.values(), self.scheduler):
                process.kill()
                process.wait()
