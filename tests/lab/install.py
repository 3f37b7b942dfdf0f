"""Installs what the lab needs from Debian: `python -m tests.lab.install`. Quick when all is there.

Where that is impossible it says so and exits with status 0, unless CI=true.
"""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rdma-lab"
KERNEL_PACKAGE = "linux-image-amd64"
PACKAGES = [
    *("qemu-system-x86", "busybox-static", "cpio", "kmod", "make", "xz-utils"),
    *("iproute2", "nftables", "iputils-ping", "procps"),
    *("rdma-core", "ibverbs-providers", "ibverbs-utils", "rdmacm-utils", "perftest"),
    *("python3-pyverbs", "libibverbs-dev", "librdmacm-dev"),
]
BOOT_MODULES = ["virtio_pci", "9pnet_virtio", "9p", "overlay"]

# The guests' root is this machine's, read-only, under an overlay that is thrown away.
INIT = """#!/busybox sh
/busybox mkdir -p /lower /rw /new
for module in /modules/*; do /busybox insmod $module; done
P9=trans=virtio,version=9p2000.L,msize=512000
/busybox mount -t 9p -o $P9,ro,cache=loose root /lower
/busybox mount -t tmpfs tmpfs /rw
/busybox mkdir /rw/upper /rw/scratch
/busybox mount -t overlay -o lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/scratch overlay /new
/busybox mkdir -p /new/lab
/busybox mount -t 9p -o $P9,cache=none lab /new/lab
/busybox cp /busybox /new/busybox
exec /busybox switch_root /new /bin/bash /lab/boot.sh
"""


class LabUnavailable(Exception):
    """This machine cannot run the lab."""


@contextmanager
def machine_lock(name):
    # Read-only, so that any user can lock a file that another made.
    path = f"/tmp/{name}.lock"
    fd = os.open(path, os.O_RDONLY | (0 if os.path.exists(path) else os.O_CREAT), 0o644)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for the process that holds {path}", file=sys.stderr)
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def run(*command, cwd=None, stdin=None):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive", "PATH": path}
    return subprocess.run(
        command, cwd=cwd, input=stdin, env=env, check=True, stdout=subprocess.PIPE
    ).stdout


def need(packages):
    query = ["dpkg-query", "-W", "-f=${db:Status-Status}\n", *packages]
    states = subprocess.run(query, capture_output=True, text=True).stdout.split()
    if states == ["installed"] * len(packages):
        return
    if os.geteuid():
        raise LabUnavailable(f"only root can install {' '.join(packages)}")
    print(f"lab: installing {' '.join(packages)}", file=sys.stderr)
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages)


def kernel():
    return next(CACHE.glob("boot/vmlinuz-*"))


def modules():
    return next((CACHE / "lib/modules").iterdir())


def build_image():
    """Unpack Debian's kernel into the cache (it is never installed) and make its initramfs."""
    print("lab: unpacking the guests' kernel", file=sys.stderr)
    shutil.rmtree(CACHE, ignore_errors=True)
    stage = CACHE / "initramfs"
    (stage / "modules").mkdir(parents=True)
    if not os.geteuid():
        run("apt-get", "update", "-qq")
    depends = run("apt-cache", "depends", KERNEL_PACKAGE).decode().split()
    run("apt-get", "download", "-qq", depends[depends.index("Depends:") + 1], cwd=CACHE)
    package = next(CACHE.glob("*.deb"))
    run("dpkg-deb", "-x", package, CACHE)
    package.unlink()
    if not (CACHE / "lib").exists():
        (CACHE / "lib").symlink_to("usr/lib")
    release = modules().name
    run("depmod", "-b", CACHE, release)
    plan = run("modprobe", "-d", CACHE, "-S", release, "--show-depends", "-a", *BOOT_MODULES)
    files = dict.fromkeys(word for word in plan.decode().split() if ".ko" in word)
    for order, file in enumerate(files):
        shutil.copy(file, stage / "modules" / f"{order:02}-{Path(file).name}")
    shutil.copy("/bin/busybox", stage)
    (stage / "init").write_text(INIT)
    (stage / "init").chmod(0o755)
    archive = run("cpio", "--quiet", "-o", "-Hnewc", cwd=stage, stdin=run("find", ".", cwd=stage))
    (CACHE / "initrd").write_bytes(archive)


def build_siw():
    """Debian's kernel leaves out software iWARP, so build that driver from Debian's source."""
    print("lab: building siw", file=sys.stderr)
    release = modules().name
    source = "linux-source-" + ".".join(release.split(".")[:2])
    need([f"linux-headers-{release}", source])
    driver = f"{source}/drivers/infiniband/sw/siw"
    run("tar", "-xf", f"/usr/src/{source}.tar.xz", "-C", CACHE, driver)
    headers = f"/usr/src/linux-headers-{release}"
    run("make", "-sj2", "-C", headers, f"M={CACHE / driver}", "CONFIG_RDMA_SIW=m")
    shutil.copy(CACHE / driver / "siw.ko", modules())
    run("depmod", "-b", CACHE, release)


def install():
    release = platform.freedesktop_os_release() if Path("/etc/os-release").exists() else {}
    if release.get("ID") != "debian" or platform.machine() != "x86_64":
        raise LabUnavailable("it needs Debian on x86-64")
    with machine_lock("rdma-lab-install"):
        try:
            need(PACKAGES)
            if not (CACHE / "initrd").exists():
                build_image()
            if not (modules() / "siw.ko").exists():
                build_siw()
        except subprocess.CalledProcessError as error:
            raise LabUnavailable(str(error)) from error


def is_required():
    return os.environ.get("CI", "").lower() == "true"


def main():
    try:
        install()
    except LabUnavailable as error:
        print(f"*** THE RDMA LAB IS SKIPPED: {error} ***", file=sys.stderr)
        return int(is_required())
    return 0


if __name__ == "__main__":
    sys.exit(main())
