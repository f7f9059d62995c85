"""Uses memory in one of several ways. It takes the way, the MiB of heap to hold, and the way's own MiB."""

import mmap
import os
import sys
import time

MIB = 1 << 20


def write_file(name: str, megabytes: int) -> None:
    with open(name, "wb") as file:
        for _ in range(megabytes // 4):
            file.write(BLOCK)
            file.flush()
            os.fdatasync(file)


BLOCK = b"x" * (4 * MIB)
way, heap_megabytes, megabytes = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if way == "spike":
    spike = b"x" * (megabytes * MIB)
    del spike
heap = b"x" * (heap_megabytes * MIB)
if way == "shared":
    shared = mmap.mmap(-1, megabytes * MIB)
    for _ in range(megabytes // 4):
        shared.write(BLOCK)
if way == "reread":
    write_file("data", megabytes)
print("ready", flush=True)
while way != "batch":
    if way == "write":
        write_file("data", megabytes)
        os.remove("data")
    if way == "reread":
        with open("data", "rb", buffering=0) as file:
            while file.read(MIB):
                pass
    time.sleep(1)
time.sleep(1)
