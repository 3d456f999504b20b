"""A program that misbehaves as its argument says. Each process that it is goes into `pids`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

mode, pids = sys.argv[1:]
with open(pids, "a") as file:
    print(os.getpid(), file=file)
    if mode.endswith("with_child"):
        sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(60)"]
        print(subprocess.Popen(sleeper).pid, file=file)

signal.signal(signal.SIGTERM, signal.SIG_IGN)
if mode == "silent":
    time.sleep(60)
if mode == "banner":
    print("Welcome!")
print("ready", json.dumps({"protocol": 1, "functions": ["dense_forward"]}), flush=True)

for line in sys.stdin:
    result = Path(line.rstrip("\n").split("\t")[2])
    if mode.startswith("hang"):
        Path(pids).with_name("hanging").touch()
        time.sleep(60)
    elif mode.startswith("crash"):
        sys.exit("index 7 is out of range")
    elif mode == "signal":
        os.kill(os.getpid(), signal.SIGKILL)
    elif mode == "noise":
        print("step 1")
    elif mode == "error":
        print("error no such kernel", flush=True)
        continue
    elif mode == "garbage":
        result.write_bytes(b"1.0 2.0 3.0")
    elif mode == "no_arrays":
        result.write_bytes((2).to_bytes(8, "little") + b"{}")
    while mode == "flood":
        sys.stdout.write("x" * 9999)
    while mode == "flood_stderr":
        sys.stderr.write("x" * 9999)
    print("ok", flush=True)
