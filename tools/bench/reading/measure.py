"""measure.py VMMPOOL SNAPSHOT...: the command's time and memory, beside Python's pickle.load.

Time is CPU time, the least of three runs, with all child processes. Memory is the peak resident
size of the largest process, which includes what it shares with its parents. The exit status is 1
if a target is missed.
"""

import os
import subprocess
import sys
from pathlib import Path

RUNS = 3
MOST_TIME, MOST_MEMORY = 2, 3
# Of the time or the memory for each byte, from the smallest file to the largest.
MOST_GROWTH = 1.5
# Freeing the objects is no part of loading them.
LOAD = "import os, pickle, sys; kept = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


def run(command: list[str]) -> tuple[float, int]:
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main() -> None:
    vmmpool, *files = sys.argv[1:]
    costs: dict[str, list[tuple[float, float]]] = {}
    missed = []
    print(f"{'file':>7}  {'':14}  {'CPU s':>6}  {'x load':>6}  {'MB':>5}  {'x file':>6}")
    for file in sorted(files, key=os.path.getsize):
        size = Path(file).stat().st_size
        commands = {
            "pickle.load": [sys.executable, "-c", LOAD, file],
            "replay --quick": [vmmpool, "replay", "--quick", file],
            "report": [vmmpool, "report", file, "-o", os.devnull],
        }
        for name, command in commands.items():
            times, memories = zip(*(run(command) for _ in range(RUNS)), strict=True)
            seconds, memory = min(times), max(memories)
            if name == "pickle.load":
                load_seconds = seconds
            else:
                costs.setdefault(name, []).append((seconds / size, memory / size))
                if seconds > MOST_TIME * load_seconds or memory > MOST_MEMORY * size:
                    missed.append(f"{name} at {size / 1e6:.0f} MB")
            print(
                f"{size / 1e6:4.0f} MB  {name:14}  {seconds:6.2f}  {seconds / load_seconds:6.2f}"
                f"  {memory / 1e6:5.0f}  {memory / size:6.2f}",
                flush=True,
            )
    for name, each in costs.items():
        time, memory = (last / first for first, last in zip(each[0], each[-1], strict=True))
        print(f"{name}: a byte of the largest file costs {time:.2f} x the time and", end=" ")
        print(f"{memory:.2f} x the memory of a byte of the smallest")
        if max(time, memory) > MOST_GROWTH:
            missed.append(f"{name} is not linear")
    if missed:
        sys.exit(f"missed: {'; '.join(missed)}")


main()
