"""How soon each command answers `--help` and a mistake, beside importing PyTorch."""

import subprocess
import sys

from tools.benchmarks.timing import median_seconds

COMMANDS = ("search", "train", "compress", "predict", "identify")
REQUESTS = {"--help": 0, "no_such_key=1": 2, "seed=-1": 2}  # with the exit status
MOST_SECONDS = 2


def seconds(*arguments, status):
    def call():
        finished = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        assert finished.returncode == status, finished.stderr

    return median_seconds(call, "cpu", 3, warmups=0)


def run(device):
    baseline = seconds("-c", "import torch", status=0)
    for command in COMMANDS:
        row = {
            f"{request} s": seconds("-m", f"bayesnas.{command}", request, status=status)
            for request, status in REQUESTS.items()
        }
        worst = max(row.values())
        yield {
            "case": command,
            **row,
            "/import torch": worst / baseline,
            "ok": worst <= MOST_SECONDS,
        }
