"""Makes this process look like Windows or macOS to teletensor: it takes away what those lack, and refuses what they do.

Call `become` before teletensor is imported. The libraries are imported first, since these are their builds for Linux.
"""

import errno
import importlib
import os
import select
import signal
import socket
import stat
import sys
import time

_LIBRARIES = "numpy.random numpy.testing grpc click rich.console rich.live rich.progress ssl subprocess uuid ctypes"

_LINUX_ONLY = {
    os: "eventfd EFD_NONBLOCK EFD_CLOEXEC memfd_create pipe2 sched_getaffinity sched_setaffinity posix_fallocate "
    "posix_fadvise fdatasync pidfd_open splice O_TMPFILE O_PATH O_DIRECT",
    select: "epoll",
    socket: "MSG_NOSIGNAL MSG_MORE TCP_INFO TCP_CORK TCP_QUICKACK TCP_KEEPIDLE TCP_USER_TIMEOUT SO_PEERCRED",
    signal: "sigtimedwait sigwaitinfo SIGRTMIN",
}
_POSIX_ONLY = {
    os: "fork register_at_fork sysconf uname getuid geteuid getpgid killpg setsid nice set_blocking get_blocking pread "
    "pwrite readv writev fchmod mkfifo wait4 sched_yield getloadavg O_NONBLOCK O_CLOEXEC O_NOFOLLOW O_DIRECTORY",
    select: "poll POLLIN POLLOUT POLLERR POLLHUP",
    socket: "AF_UNIX MSG_DONTWAIT SO_REUSEPORT SCM_RIGHTS",
    signal: "pthread_sigmask pthread_kill alarm setitimer SIGKILL SIGSTOP SIGCONT SIGHUP SIGUSR1 SIGPIPE SIGALRM",
    time: "clock_gettime clock_gettime_ns",
}


def become(platform, hosts):
    """Only the system's resolver knows `hosts`, which maps names to lists of IP addresses."""
    for name in [*_LIBRARIES.split(), "asyncio", "multiprocessing", "concurrent.futures.thread"]:
        importlib.import_module(name)
    sys.platform = platform
    _remove(_LINUX_ONLY)
    sys.addaudithook(_refuse_linux_files)
    resolve = socket.getaddrinfo
    socket.getaddrinfo = lambda host, *rest, **options: [
        entry for ip in hosts.get(host, [host]) for entry in resolve(ip, *rest, **options)
    ]
    if platform == "win32":
        _remove(_POSIX_ONLY)
        sys.modules.update(dict.fromkeys(["resource", "fcntl", "termios", "pwd", "grp"]))
        socket.socket.sendmsg = socket.socket.recvmsg = socket.socket.recvmsg_into = None
        socket.socketpair, select.select = _tcp_pair, _for_sockets_only(select.select)
        socket.socket.setsockopt = _without_timevals(socket.socket.setsockopt)


def _remove(names_by_module):
    for module, names in names_by_module.items():
        for name in names.split():
            vars(module).pop(name, None)


def _refuse_linux_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm")):
        raise FileNotFoundError(errno.ENOENT, "There is no such file on a laptop", arguments[0])


def _tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        return listener.accept()[0], near


def _for_sockets_only(select):
    def checked(readers, writers, *rest):
        assert all(stat.S_ISSOCK(os.fstat(it).st_mode) for it in [*readers, *writers]), "Windows selects on sockets"
        return select(readers, writers, *rest)

    return checked


def _without_timevals(setsockopt):
    def checked(sock, level, option, value):
        assert level != socket.SOL_SOCKET or option not in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO), "no timeval"
        return setsockopt(sock, level, option, value)

    return checked
