"""`launcher chat`."""

import re
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from launcher.cli.options import DEFAULT_URL, ApiKey, CaCert, Url, fail, print_error, print_note
from launcher.cli.talk.connect import DEFAULT_ADDRESS, Address, MaxTokens, ModelName, Seed, Temperature, Tls, connect
from launcher.cli.talk.model import EXIT_USAGE, AnswerError, Message, RemoteModel, Sampling
from launcher.cli.talk.terminal import print_answer, without_surrogates
from launcher.wording import nearest, printable

_FENCE = '"""'
_HELP = f"""\
  /clear         Forget the conversation.
  /retry         Ask the last question again.
  /system TEXT   Set the system message, or remove it if there is no TEXT.
  /help          Show this list.
  /exit          Leave. So do exit, quit and Ctrl-D.
  {_FENCE}            Begin and end a message of several lines.
  Ctrl-C         Stop an answer."""
# Each command, with the spellings that people bring from other programs.
_SPELLINGS = {
    "/clear": ("/clear", "/reset", "/new"),
    "/retry": ("/retry",),
    "/system": ("/system",),
    "/help": ("/help", "/?", "help", "?"),
    "/exit": ("/exit", "/quit", "/bye", "/q", "exit", "quit", "exit()", "quit()", ":q"),
}
_COMMANDS = {spelling: command for command, spellings in _SPELLINGS.items() for spelling in spellings}
_LOOKS_LIKE_A_COMMAND = re.compile(r"/[a-z]+")


def chat(
    context: typer.Context,
    url: Url = DEFAULT_URL,
    model: ModelName = "",
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message, to instruct the model.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.7,
    seed: Seed = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_cert: CaCert = None,
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Talk with a running server's model.

    In the conversation, /help lists the commands, and /exit or Ctrl-D leaves.

    Examples:
      launcher chat
      launcher chat --url gpu-host:8000 --system "Answer in one sentence."
    """
    remote = connect(context, url, address, model, api_key, ca_cert, tls=tls)
    if remote.task != "generate":
        fail(f"{remote.name} cannot talk: its task is to {remote.task}; --model names another", EXIT_USAGE)
    if not remote.has_chat_template:
        advice = "`launcher generate` has it continue a text, and model.chat_template gives it one"
        fail(f"{remote.name} has no chat template; {advice}", EXIT_USAGE)
    if sys.stdin.isatty():
        import readline  # noqa: F401 - gives input() line editing

        print(f"Talking with {printable(remote.name)}.\n/help lists the commands, and Ctrl-D leaves.")
    Conversation(remote, Sampling(max_tokens, temperature, seed), without_surrogates(system or "")).hold()


class Conversation:
    def __init__(self, remote: RemoteModel, sampling: Sampling, system: str) -> None:
        self._remote = remote
        self._sampling = sampling
        self._system = system
        self._history: list[Message] = []  # A question enters it only together with its whole answer.
        self._last_asked: list[Message] = []  # the last question after its history, whether or not it was answered

    def hold(self) -> None:
        """Goes on until the user leaves, or the input ends."""
        for entry in _entries():
            word, _, rest = entry.partition(" ")
            command = "/system" if word == "/system" else _COMMANDS.get(entry.lower())
            if command == "/exit":
                return
            if command:
                self._obey(command, _unfenced(rest))
            elif _LOOKS_LIKE_A_COMMAND.fullmatch(entry):
                meant = nearest(entry, list(_SPELLINGS))
                advice = f"did you mean {meant}?" if meant else "/help lists the commands"
                print_error(f"{entry} is not a command; {advice}")
            elif question := _unfenced(entry):
                self._ask([*self._history, {"role": "user", "content": question}])

    def _obey(self, command: str, argument: str) -> None:
        match command:
            case "/help":
                print(_HELP, flush=True)
            case "/clear":
                self._history = []
                self._last_asked = []
                print_note("The conversation is forgotten.")
            case "/system":
                self._system = argument
                print_note("The system message is set." if argument else "There is no system message now.")
            case "/retry" if self._last_asked:
                self._ask(self._last_asked)
            case "/retry":
                print_error("there is no question to ask again")

    def _ask(self, messages: list[Message]) -> None:
        self._last_asked = messages
        opening = [{"role": "system", "content": self._system}] if self._system else []
        try:
            answer = print_answer(self._remote.stream(opening + messages, self._sampling, separate_reasoning=True))
        except AnswerError as error:
            print_error(error)
            if self._history and error.exit_code == EXIT_USAGE:
                print_note("If the conversation has grown too long, /clear starts a new one.")
        except KeyboardInterrupt:
            print_note("(stopped; the model will not remember this question)")
        else:
            self._history = [*messages, answer]


def _entries() -> Iterator[str]:
    """Yields each line, or the lines between two fences, until the input ends or the user interrupts."""
    lines: list[str] = []
    while True:
        prompt = ". " if lines else "> "
        try:
            lines.append(without_surrogates(input(prompt if sys.stdin.isatty() else "")))
        except UnicodeDecodeError:
            print_error("that line is not valid text in this locale")
            continue
        except KeyboardInterrupt:
            print()
            if not lines:
                return
            lines = []
            continue
        except EOFError:
            print()
            yield "\n".join(lines).strip()
            return
        entry = "\n".join(lines).strip()
        if not _is_open(entry.removeprefix("/system ")):
            lines = []
            yield entry


def _is_open(entry: str) -> bool:
    return entry.startswith(_FENCE) and not entry.removeprefix(_FENCE).endswith(_FENCE)


def _unfenced(entry: str) -> str:
    if entry.startswith(_FENCE):
        return entry.removeprefix(_FENCE).removesuffix(_FENCE).strip("\n")
    return entry.strip()
