"""Have Linux keep this process from changing files outside its folder, from the network, and from starting others.

None of it needs privileges, and none of it can be undone. `sandbox.py` runs this file's text in a program's own
process, so it imports only the standard library. See the manual pages landlock(7), user_namespaces(7) and seccomp(2).
"""

import ctypes
import errno
import os
import struct

# System calls that the C library may have no function for. They have these numbers on both x86-64 and ARM64.
FIRST_SHARED_CALL = 424
MOUNT_SETATTR = 442
LANDLOCK_CREATE_RULESET = 444
LANDLOCK_ADD_RULE = 445
LANDLOCK_RESTRICT_SELF = 446

LANDLOCK_RULE_PATH_BENEATH = 1
LANDLOCK_WRITE_FILE = 1 << 1
LANDLOCK_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # remove, make, link or move any kind of entry
LANDLOCK_TRUNCATE = 1 << 14  # since Linux 6.2. An older kernel refuses the rules, as it could not uphold them

CLONE_THREAD = 0x10000
CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
MS_BIND = 0x1000
MS_PRIVATE = 0x40000
MOUNT_ATTR_RDONLY = 1
MOUNT_ATTR_NODEV = 4
AT_FDCWD = -100
AT_RECURSIVE = 0x8000

PR_SET_SECCOMP = 22
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522
SECCOMP_MODE_FILTER = 2
SECCOMP_ALLOW = 0x7FFF0000
SECCOMP_ERRNO = 0x50000
SECCOMP_NUMBER_OFFSET = 0
SECCOMP_ARCHITECTURE_OFFSET = 4
SECCOMP_FIRST_ARGUMENT_OFFSET = 16
BPF_LOAD = 0x20
BPF_IF_EQUAL = 0x15
BPF_IF_AT_LEAST = 0x35
BPF_IF_ANY_BIT = 0x45
BPF_RETURN = 0x06

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# What a ban on writing leaves open, with the numbers of the calls that do it.
DENIED_CALLS: dict[str, dict[str, tuple[int, ...]]] = {
    "socket, socketpair": {"x86_64": (41, 53), "aarch64": (198, 199)},
    "chmod": {"x86_64": (90, 91, 268), "aarch64": (52, 53)},
    "chown": {"x86_64": (92, 93, 94, 260), "aarch64": (54, 55)},
    "utime": {"x86_64": (132, 235, 261, 280), "aarch64": (88,)},
    "setxattr, removexattr": {"x86_64": (188, 189, 190, 197, 198, 199), "aarch64": (5, 6, 7, 14, 15, 16)},
    "ioctl, which sets a file's flags": {"x86_64": (16,), "aarch64": (29,)},
    "kill, sigqueue": {"x86_64": (62, 129, 200, 234, 297), "aarch64": (129, 130, 131, 138, 240)},
    "setpgid, by which it would leave the group that is killed": {"x86_64": (109,), "aarch64": (154,)},
    "fork, since each process would get the limits anew": {"x86_64": (57, 58), "aarch64": ()},
}
CLONE_CALLS = {"x86_64": 56, "aarch64": 220}  # it starts a thread or a process, as its flags say


def confine(method: str) -> None:
    """To the working directory, by "landlock" or "namespaces". Raises if the system cannot do all of it."""
    _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if method == "landlock":
        _deny_writes_by_landlock()
    else:
        _deny_writes_by_namespaces()
    _call("capset", struct.pack("Ii", CAPABILITY_VERSION_3, 0), bytes(24))  # even root is left with no capability
    _deny_calls()


def _call(function: str, *arguments: int | bytes | None) -> int:
    """A function of the C library."""
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function} failed")
    return result


def _deny_writes_by_landlock() -> None:
    changes = LANDLOCK_WRITE_FILE | LANDLOCK_CHANGE_FOLDER | LANDLOCK_TRUNCATE
    handled = struct.pack("Q", changes)
    ruleset = _call("syscall", LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    for path, allowed in ((".", changes), (os.devnull, LANDLOCK_WRITE_FILE)):
        rule = struct.pack("=Qi", allowed, os.open(path, os.O_RDONLY))
        _call("syscall", LANDLOCK_ADD_RULE, ruleset, LANDLOCK_RULE_PATH_BENEATH, rule, 0)
    _call("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0)


def _deny_writes_by_namespaces() -> None:
    """In a private copy of the mounts, make all read-only but the working directory and /dev/null."""
    folder = os.getcwdb()
    id_maps = {"uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    _call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    for name, text in {"setgroups": "deny", **id_maps}.items():
        with open(f"/proc/self/{name}", "w", encoding="ascii") as file:
            file.write(text)

    lock = struct.pack("4Q", MOUNT_ATTR_RDONLY | MOUNT_ATTR_NODEV, 0, MS_PRIVATE, 0)
    _call("syscall", MOUNT_SETATTR, AT_FDCWD, b"/", AT_RECURSIVE, lock, len(lock))
    for path, lifted in ((folder, MOUNT_ATTR_RDONLY), (os.devnull.encode(), MOUNT_ATTR_NODEV)):
        unlock = struct.pack("4Q", 0, lifted, 0, 0)
        _call("mount", path, path, None, MS_BIND, None)
        _call("syscall", MOUNT_SETATTR, AT_FDCWD, path, 0, unlock, len(unlock))
    os.chdir(folder)  # onto the new mount


def _deny_calls() -> None:
    """Install a seccomp filter. A row is an operation, the rows to skip if it is true and if false, and a value."""
    machine = os.uname().machine
    refuse = (BPF_RETURN, 0, 0, SECCOMP_ERRNO | errno.EACCES)
    rows = [
        (BPF_LOAD, 0, 0, SECCOMP_ARCHITECTURE_OFFSET),
        (BPF_IF_EQUAL, 1, 0, ARCHITECTURES[machine]),  # 32-bit calls have other numbers
        refuse,
        (BPF_LOAD, 0, 0, SECCOMP_NUMBER_OFFSET),
        # Newer calls, such as io_uring's, can do the same things. Told that there are none, libraries use the older.
        (BPF_IF_AT_LEAST, 0, 1, FIRST_SHARED_CALL),
        (BPF_RETURN, 0, 0, SECCOMP_ERRNO | errno.ENOSYS),
    ]
    for numbers in DENIED_CALLS.values():
        for number in numbers[machine]:
            rows += [(BPF_IF_EQUAL, 0, 1, number), refuse]
    rows += [
        (BPF_IF_EQUAL, 0, 3, CLONE_CALLS[machine]),
        (BPF_LOAD, 0, 0, SECCOMP_FIRST_ARGUMENT_OFFSET),
        (BPF_IF_ANY_BIT, 1, 0, CLONE_THREAD),
        refuse,
        (BPF_RETURN, 0, 0, SECCOMP_ALLOW),
    ]

    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
    _call("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, struct.pack("HP", len(rows), ctypes.addressof(code)), 0, 0)
