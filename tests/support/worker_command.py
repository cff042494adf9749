"""Starts `teletensor worker` as a user does."""

import contextlib
import re
import subprocess

from tests.support.helpers import environment, process


def command(*flags, **variables):
    return process("-m", "teletensor", "worker", *flags, env=environment(**variables), stderr=subprocess.PIPE)


@contextlib.contextmanager
def worker(*flags, listen="127.0.0.1:0", **variables):
    with command("--listen", listen, *flags, **variables) as child:
        child.address = re.search(r"Listening on (\S+)", child.stderr.readline())[1]
        yield child


def refusal(*flags, **variables):
    with command(*flags, **variables) as child:
        complaint = child.communicate()[1]
    assert child.returncode in (1, 2)
    assert "Traceback" not in complaint
    return complaint
