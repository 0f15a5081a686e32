"""The kazoo driver, for lock cycles. It reads one job per line; benches/compare/job.rs has the format."""

import logging
import os
import sys
import threading
import time

from kazoo.client import KazooClient
from kazoo.exceptions import LockTimeout

WRITER_WEIGHT = 1 << 20
# Before 2.9 a reader and a later writer can deadlock.
ACQUIRE_TIMEOUT_SECONDS = 3


def run_job(
    servers: str, path: str, sessions: int, tasks: int, read_percent: int, ramp: float, duration: float
) -> str:
    clients = [KazooClient(servers, timeout=30) for _ in range(sessions)]
    for client in clients:
        client.start()
    grants: list[tuple[float, float]] = []
    holder_weight = 0
    weight_lock = threading.Lock()
    window_start = window_end = float("inf")

    def run_cycles(client: KazooClient, is_reader: bool) -> None:
        nonlocal holder_weight
        read_lock = client.ReadLock(path)
        write_lock = client.WriteLock(path)
        while (start := time.monotonic()) < window_end:
            lock, weight = (read_lock, 1) if is_reader else (write_lock, WRITER_WEIGHT)
            try:
                lock.acquire(timeout=ACQUIRE_TIMEOUT_SECONDS if read_percent else None)
            except LockTimeout:
                continue
            with weight_lock:
                if holder_weight >= (WRITER_WEIGHT if is_reader else 1):
                    sys.stderr.write(f"mutual exclusion violated: holder weight {holder_weight}\n")
                    os._exit(1)
                holder_weight += weight
            grants.append((start, time.monotonic()))
            with weight_lock:
                holder_weight -= weight
            lock.release()

    roles = [(client, 100 * i >= (100 - read_percent) * tasks * sessions) for i, client in enumerate(clients * tasks)]
    threads = [threading.Thread(target=run_cycles, args=role) for role in roles]
    for thread in threads:
        thread.start()
    window_start = time.monotonic() + ramp
    window_end = window_start + duration
    for thread in threads:
        thread.join()
    for client in clients:
        client.stop()
        client.close()
    latencies = sorted(int((granted - start) * 1e6) for start, granted in grants if granted >= window_start) or [0]
    rate = sum(window_start <= granted < window_end for _, granted in grants) / duration
    return f"{rate} {latencies[len(latencies) // 2]} {latencies[len(latencies) * 99 // 100]} {len(grants)}"


def main() -> None:
    logging.disable()
    for line in sys.stdin:
        job = line.split()
        ramp = int(job[10]) / 1000
        duration = int(job[11]) / 1000
        print(run_job(job[0], job[3], int(job[4]), int(job[5]), int(job[6]), ramp, duration))


main()
