"""Stands between sshd and its SFTP server, and spoils requests as the files in a folder say."""

import os
import random
import struct
import subprocess
import sys
import threading
from pathlib import Path

SERVER, FOLDER = sys.argv[1], Path(sys.argv[2])
# These start an operation: open, lstat, opendir, remove, mkdir, rmdir, stat, and the extensions.
STARTS, DELETES = {3, 7, 11, 13, 14, 15, 17, 200}, {13, 15}
STATUS, DENIED, FAILURE = 101, 3, 4

server = subprocess.Popen(SERVER, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
writing, replies_left = threading.Lock(), [float("inf")]


def read_packets(stream):
    while len(head := stream.read(4)) == 4:
        yield head + stream.read(int.from_bytes(head))


def send(packet):
    with writing:
        sys.stdout.buffer.write(packet)
        sys.stdout.buffer.flush()


def refuse(packet, code):
    send(struct.pack(">IB4sII4sI", 21, STATUS, packet[5:9], code, 4, b"nope", 0))


def relay_replies():
    for packet in read_packets(server.stdout):
        if (left := replies_left[0]) <= 0:
            send(packet[: len(packet) // 2])
            os._exit(1)
        replies_left[0] = left - 1
        send(packet)


threading.Thread(target=relay_replies, daemon=True).start()
for packet in read_packets(sys.stdin.buffer):
    rate, denies_deletes = map(float, (FOLDER / "rules").read_text().split())
    if denies_deletes and packet[4] in DELETES:
        refuse(packet, DENIED)
        continue
    if packet[4] in STARTS and random.random() < rate:
        with open(FOLDER / "faults", "ab") as file:
            file.write(b".")
        if random.random() < 0.5:
            refuse(packet, FAILURE)
            continue
        replies_left[0] = random.randrange(3)
    server.stdin.write(packet)
    server.stdin.flush()
