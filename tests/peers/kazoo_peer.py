"""Runs one kazoo recipe per input line, and prints one response line."""

import sys

from kazoo.client import KazooClient
from kazoo.exceptions import LockTimeout
from kazoo.recipe.barrier import DoubleBarrier
from kazoo.recipe.lock import Lock, ReadLock, WriteLock

LOCK_TYPES: dict[str, type[Lock]] = {"read": ReadLock, "write": WriteLock, "mutex": Lock}

held_locks: list[Lock] = []
entered_barriers: list[DoubleBarrier] = []


def handle_command(client: KazooClient, command: str, path: str = "", number: str = "0") -> str:
    timeout_seconds = int(number) / 1000
    if command == "release":
        held_locks.pop().release()
        return "released"
    if command == "set-barrier":
        client.Barrier(path).create()
        return "set"
    if command == "remove-barrier":
        client.Barrier(path).remove()
        return "removed"
    if command == "await-barrier":
        return "open" if client.Barrier(path).wait(timeout_seconds) else "timeout"
    if command == "enter":
        entered_barriers.append(DoubleBarrier(client, path, int(number)))
        entered_barriers[-1].enter()
        return "inside"
    if command == "leave":
        entered_barriers.pop().leave()
        return "left"
    lock = LOCK_TYPES[command](client, path, "kazoo")
    try:
        lock.acquire(timeout=timeout_seconds)
    except LockTimeout:
        return "timeout"
    held_locks.append(lock)
    return "granted"


def main() -> None:
    client = KazooClient(sys.argv[1])
    client.start()
    for line in sys.stdin:
        print(handle_command(client, *line.split()))


main()
