"""Running `forerun` as a user does."""

import subprocess
import sys

COMMAND = [sys.executable, "-c", "from forerun.cli.entry import start; start()"]


def forerun(*arguments, stdin=b""):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=120)
    return done.returncode, done.stdout.decode(), done.stderr.decode()
