"""All that needs a GPU, without a network, in one report: python -m benchmarks.gpu

Each part is a program of its own with a time limit, so one that fails or hangs does not stop the others. This file
imports nothing that might be missing.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = {
    "machine": "benchmarks.machine",
    "demo": "benchmarks.demo",
    "kernels": "benchmarks.update",
    "law": "pytest -q --tb=short --disable-warnings -rfEs -p no:cacheprovider",
    "levels": "benchmarks.levels",
    "host": "benchmarks.host_time --rounds 9",
    "finetune": "benchmarks.finetune --parts ragged memory --models qwen2",
    "gpt2": "benchmarks.compiled --model gpt2-124m",
    "llama": "benchmarks.compiled --model llama-400m",
}


def run(command, env, log, seconds):
    """Gives "passed", or how the command failed."""
    with open(log, "w") as output:
        options = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen([sys.executable, "-u", "-m", *command], cwd=ROOT, env=env, **options) as process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                return f"FAILED: stopped after {seconds} s"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
    return f"FAILED with status {status}" if status else "passed"


def report(outcomes, folder):
    lines = ["# fmpt on a GPU", "", "| part | outcome | seconds |", "| --- | --- | --- |"]
    lines += [f"| {name} | {outcome} | {seconds:.0f} |" for name, (outcome, seconds) in outcomes.items()]
    for name in outcomes:
        output = (folder / f"{name}.log").read_text(errors="replace").splitlines()
        lines += ["", f"## {name}", "", *(f"    {line}" for line in output[-150:])]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that the environment lacks")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu", help="the folder for report.md and the logs")
    parser.add_argument("--seconds", type=int, default=480, help="the limit of each part")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try this program itself")
    options = parser.parse_args()

    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    commands = {name: PARTS[name].split() for name in options.parts}
    # tests/cuda lets ranks share one GPU, and simulates one under a CPU build of torch.
    paths = [ROOT / "tests/cuda/site", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    if options.wheels:
        paths.append(ROOT / "build/wheels")
        install = ["pip", "install", "--no-index", "--no-deps", "--upgrade", "--target", paths[-1]]
        commands = {"wheels": [*install, *options.wheels.resolve().glob("*.whl")], **commands}
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "FMPT_RESULTS": str(folder)}
    env |= {"FMPT_TEST_GPU": "1", "HF_HUB_OFFLINE": "1", "FMPT_SMALL": "1" if options.small else ""}

    outcomes = {}
    for name, command in commands.items():
        start = time.monotonic()
        outcome = run(command, env, folder / f"{name}.log", options.seconds)
        outcomes[name] = outcome, time.monotonic() - start
        print(f"{name}: {outcome}", flush=True)
        (folder / "report.md").write_text(report(outcomes, folder))  # each time, in case this program is stopped
    print(f"The report is {folder / 'report.md'}")
    return any(outcome != "passed" for outcome, _ in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
