"""`forerun` in a pseudo-terminal, where a person would type."""

import fcntl
import os
import pty
import re
import select
import subprocess
import tempfile
import termios

from support.command import COMMAND


class Terminal:
    def __init__(self, *arguments, env=None, **ends):
        """`ends` sends a stream elsewhere. The chat's history goes to a folder of its own by default."""
        self.screen, inside = pty.openpty()
        termios.tcsetwinsize(inside, (50, 200))
        self._state, self._unread = tempfile.TemporaryDirectory(), b""
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            env=os.environ | {"TERM": "xterm", "XDG_STATE_HOME": self._state.name} | (env or {}),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # so that the key Ctrl-C is a signal
            **dict.fromkeys(["stdin", "stdout", "stderr"], inside) | ends,
        )
        os.close(inside)

    def press(self, keys):
        os.write(self.screen, keys.encode() if isinstance(keys, str) else keys)

    def until(self, pattern):
        """All that has come since the last match, up to the end of this one."""
        while not (found := re.search(pattern, self._unread)):
            assert select.select([self.screen], [], [], 60)[0], self._unread
            try:
                new = os.read(self.screen, 4096)
            except OSError:
                new = b""
            assert new, self._unread
            self._unread += new
            self.press(b"\x1b[1;1R" * new.count(b"\x1b[6n"))  # where the cursor is
        seen, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        return seen

    def prompt(self):
        """A terminal marks a paste only once the program has asked for that, as it does at each prompt."""
        return self.until(rb"(?s)\x1b\[\?2004h.*?>")

    def enter(self, keys):
        """Gives what is shown up to the next prompt."""
        self.press(keys)
        self.press("\r")
        self.until(rb"\x1b\[\?2004l")
        return self.prompt().decode()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)
        self._state.cleanup()
