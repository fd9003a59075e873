"""The process that runs Ray's driver. Its one argument is the descriptor of a pipe to the command."""

import os
import signal
import sys
import threading
from contextlib import closing
from multiprocessing.connection import Connection

from forerun.errors import ForerunError, needs_extra, one_line


def _drive(command: Connection) -> None:
    """Sends notes and records, and at the end an error or None."""
    job, turn = command.recv(), threading.Lock()

    def send(message: object) -> None:
        with turn:  # Another thread tells of lost nodes.
            command.send(message)

    threading.Thread(target=_end_with, args=[command], daemon=True).start()
    failure = None
    try:
        with needs_extra("ray", "--ray"):
            from forerun.tools.batch.cluster import answer_on_cluster

        with closing(answer_on_cluster(job, send)) as answers:
            for answered in answers:
                send(answered)
    except ForerunError as error:
        failure = error
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error):.300}"
        failure = ForerunError(f"Ray's driver failed ({cause}); see Ray's logs, and run the command again.")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that the hang-up lets Ray shut down in peace
    send(failure)


def _end_with(command: Connection) -> None:
    """The command sends nothing more, so this wakes when it hangs up or is killed."""
    command.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)  # on which Ray shuts down in order


if __name__ == "__main__":
    _drive(Connection(int(sys.argv[1])))
