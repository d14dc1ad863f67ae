"""The one place where the command's text leaves the process.

Names in models, spaces and tables are written by strangers, and a server's errors may quote them.
While a command runs, `sys.stdout` and `sys.stderr` are therefore replaced by streams that spell out
every control character, and that hide passwords. Results, errors, help, warnings and logs all pass
through these, whoever prints them.
"""

import io
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import NamedTuple, TextIO

from latency_tables.errors import LatlabError

# These are the C0 and C1 controls, and those of Unicode that break a line or reorder it.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_CONTROL_BUT_NEWLINE = re.compile(f"(?!\n){_CONTROL.pattern}")
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:]*:)[^\s/]+(?=@)|([?&]\w*password=)[^\s&'\"]+")


def one_line(text: str) -> str:
    """Returns the text with every control character spelled out, line breaks included."""
    return _CONTROL.sub(_spelled_out, text)


_BROKEN_PIPE_STATUS = 141  # A shell reports this for a program that SIGPIPE has ended.


class SafeStream(io.TextIOBase):
    """Writes text so that a terminal only shows it, whatever the text and the encoding are."""

    encoding = "utf-8"  # It takes any text, so that libraries need not work around it.

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream
        """The real stream. Python has None for one that was closed before it started."""

    def write(self, text: str) -> int:
        """Writes the text at once. What the real encoding lacks is spelled out too."""
        harmless = _CONTROL_BUT_NEWLINE.sub(_spelled_out, text)
        if harmless:
            self._deliver(harmless)
        return len(text)

    def isatty(self) -> bool:
        return self.stream is not None and self.stream.isatty()

    def fileno(self) -> int:
        return super().fileno() if self.stream is None else self.stream.fileno()

    def _deliver(self, text: str) -> None:
        """Writes harmless text. Each kind of stream decides what a failure means."""
        raise NotImplementedError

    def _send(self, text: str) -> None:
        if self.stream is None:
            raise OSError(0, "it is closed")
        encoding = self.stream.encoding or self.encoding
        self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        self.stream.flush()


class ResultStream(SafeStream):
    """Standard output. A result that cannot be delivered is an error."""

    def _deliver(self, text: str) -> None:
        try:
            self._send(text)
        except BrokenPipeError:
            # The reader has had enough, as `head` has. Other tools end in silence too.
            raise SystemExit(_BROKEN_PIPE_STATUS) from None
        except OSError as error:
            raise LatlabError(f"cannot write to standard output: {error.strerror}") from None


class MessageStream(SafeStream):
    """Standard error. It hides passwords, and keeps a line of progress below the other text."""

    def __init__(self, stream: TextIO | None, passwords: Iterable[str]) -> None:
        super().__init__(stream)
        self._passwords = list(passwords)
        self._status_width = 0

    def show_status(self, text: str) -> None:
        """Shows a line on a terminal, until the next status or message takes its place."""
        room = shutil.get_terminal_size().columns - 1
        line = self._without_passwords(one_line(text))[:room]
        self._deliver(line)
        self._status_width = len(line)

    def _deliver(self, text: str) -> None:
        erasing = f"\r{' ' * self._status_width}\r" if self._status_width else ""
        self._status_width = 0
        # There is nowhere to report this failure, and a lost message is no reason to stop work.
        with suppress(OSError):
            self._send(erasing + self._without_passwords(text))

    def _without_passwords(self, text: str) -> str:
        for password in self._passwords:
            text = text.replace(f":{one_line(password)}@", ":***@")
        return _PASSWORD_IN_URL.sub(r"\1\2***", text)


class Streams(NamedTuple):
    """Where a command's results go, and where everything else does."""

    results: ResultStream
    messages: MessageStream


_guarding: list[Streams] = []


@contextmanager
def guarded(passwords: Iterable[str]) -> Iterator[Streams]:
    """Replaces `sys.stdout` and `sys.stderr` with safe streams.

    A password in a well-formed URL is always hidden. `passwords` are hidden in any other too.
    """
    safe = Streams(ResultStream(sys.stdout), MessageStream(sys.stderr, passwords))
    _guarding.append(safe)
    try:
        with redirect_stdout(safe.results), redirect_stderr(safe.messages):
            yield safe
    finally:
        _guarding.pop()


def streams() -> Streams:
    """Returns the streams of the command that is running."""
    return _guarding[-1]


def _spelled_out(control: re.Match[str]) -> str:
    return control[0].encode("unicode_escape").decode()
