"""Runs a static program on an emulated processor with AVX-512 BF16, which QEMU lacks.

    python bochs.py PROGRAM

Bochs emulates a whole PC, so this boots Linux with the program as its only file, and relays
stdin and stdout through two disks. guest.cpp is the other end.

Needs Bochs 3.0 (Debian 13's bochs, bochs-term, bochsbios and vgabios), a Linux kernel in /boot,
cpio, isolinux, syslinux-common and xorriso. Bochs 2.7 has no BF16, and on Debian's 3.1 Linux 6.1
does not boot.
"""

import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
from itertools import count
from pathlib import Path

PACKET = struct.Struct("<510sH")
DISK_BYTES = 16384 * 16 * 63 * PACKET.size  # whole cylinders
BOOT_SECONDS = 300  # it takes about 15
BOOT_FILES = ("/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32")
# Linux does not boot with Bochs's FSRM, ACPI or AMX. A crash of the program becomes a triple
# fault, which ends Bochs.
LINUX_OPTIONS = "clearcpuid=fsrm acpi=off console=ttyS0,115200 quiet panic=-1 reboot=triple"
MACHINE = """
cpu: model=sapphire_rapids, exclude_features="amx,amx_int8,amx_bf16"
cpu: ips=100000000, reset_on_triple_fault=0
memory: guest=512, host=512
romimage: file=$BXSHARE/BIOS-bochs-latest
vgaromimage: file=$BXSHARE/VGABIOS-lgpl-latest
display_library: term
sound: driver=dummy
ata0-master: type=disk, path=stdin.img
ata0-slave: type=disk, path=stdout.img
ata1-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console.log
log: bochs.log
panic: action=fatal
"""


def write_boot_disc(folder, program):
    disc = folder / "disc"
    disc.mkdir()
    for file in BOOT_FILES:
        shutil.copy(file, disc)
    shutil.copy(max(Path("/boot").glob("vmlinuz-*"), default="/boot/vmlinuz"), disc / "linux")
    shutil.copy(program, folder / "init")
    archive = ["cpio", "--create", "--quiet", "--format=newc", "--file=disc/initrd"]
    subprocess.run(archive, input=b"init", cwd=folder, check=True)
    (disc / "isolinux.cfg").write_text(f"default linux initrd=initrd {LINUX_OPTIONS}\n")
    bootable = ["-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"]
    subprocess.run(["xorrisofs", "-quiet", *bootable, "-o", folder / "boot.iso", disc], check=True)


def empty_disk(path):
    disk = os.open(path, os.O_RDWR | os.O_CREAT)
    os.truncate(disk, DISK_BYTES)
    return disk


def send_stdin(disk):
    while data := os.read(sys.stdin.fileno(), PACKET.size - 2):
        os.write(disk, PACKET.pack(data, len(data)))


def receive_stdout(disk, has_spoken):
    for offset in count(step=PACKET.size):
        while not PACKET.unpack(os.pread(disk, PACKET.size, offset))[1]:
            time.sleep(0.002)
        # The first sight may have been of half a write.
        data, size = PACKET.unpack(os.pread(disk, PACKET.size, offset))
        os.write(sys.stdout.fileno(), data[:size])
        has_spoken.set()


def in_background(relay, *arguments):
    thread = threading.Thread(target=relay, args=arguments, daemon=True)
    thread.start()
    return thread


def failure_of(folder, program):
    """Serves until stdin ends, or returns what went wrong before that."""
    write_boot_disc(folder, program)
    (folder / "bochsrc").write_text(MACHINE)
    has_spoken, deadline = threading.Event(), time.monotonic() + BOOT_SECONDS
    sender = in_background(send_stdin, empty_disk(folder / "stdin.img"))
    in_background(receive_stdout, empty_disk(folder / "stdout.img"), has_spoken)
    bochs = subprocess.Popen(
        ["bochs", "-f", "bochsrc"],
        cwd=folder,
        env=os.environ | {"TERM": "vt100"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )
    try:
        while sender.is_alive():
            if bochs.poll() is not None:
                return "Bochs or the program ended early"
            if not has_spoken.is_set() and time.monotonic() > deadline:
                return f"the program printed nothing in {BOOT_SECONDS} seconds"
            sender.join(0.1)
    finally:
        bochs.kill()
        bochs.wait()
    return None


def main(program):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory() as folder:
        try:
            failure = failure_of(Path(folder), program)
        except FileNotFoundError as error:
            failure = f"{error.filename} is missing"
        if failure:
            logs = [log.read_text(errors="replace")[-4000:] for log in Path(folder).glob("*.log")]
            sys.exit("\n".join([*logs, __doc__, failure]))


if __name__ == "__main__":
    main(*sys.argv[1:])
