"""`kvext chat`"""

import re
import sys
from argparse import Namespace

from kvext.cli import pipes, reading
from kvext.cli.conversation import Conversation
from kvext.cli.flags import load_model, search_options, system_messages
from kvext.cli.terminal import report, show
from kvext.errors import CacheFullError, InputError
from kvext.system import console
from kvext.text.chat import Message

_HELP = (
    "/undo takes back the last exchange, /retry answers again, "
    "/save FILE and /load FILE keep a chat, /quit leaves"
)


def run(flags: Namespace) -> int:
    conversation = Conversation(load_model(flags), system_messages(flags), search_options(flags))
    if typed := reading.from_terminal() if sys.stdin.isatty() else None:
        report(_HELP)
    while True:
        try:
            line = typed() if typed else pipes.read_line(conversation.max_length)
            line = line.strip()
            if line == "/quit":
                return 0
            _obey(conversation, line, flags.max_new_tokens)
        except EOFError:
            return 0
        except KeyboardInterrupt:
            if not typed:
                raise
            report("\n(/quit or Ctrl-D leaves)")
        except (InputError, CacheFullError, OSError) as error:
            if console.has_lost_reader(error):
                raise
            report(f"{error}; the conversation is unchanged")


def _obey(conversation: Conversation, line: str, max_new_tokens: int) -> None:
    history = conversation.history
    if line in ("/undo", "/retry") and not history:
        report(f"there is nothing to {line[1:]}")
    elif line == "/undo":
        del history[-2:]
        report("(undone)")
    elif line == "/retry":
        _answer(conversation, history[:-1], max_new_tokens)
    elif match := re.fullmatch(r"""/(save|load)\s+(["']?)(.+)\2""", line):
        (conversation.save if match[1] == "save" else conversation.load)(match[3])
        report("(saved)" if match[1] == "save" else "(loaded)")
    elif reading.COMMAND.fullmatch(line):
        report(f"{_HELP}; put a message that looks like a command in quotes")
    elif re.search("[\udc80-\udcff]", line):
        raise InputError(f"the line is not {sys.stdin.encoding} text")
    elif line:
        _answer(conversation, [*history, {"role": "user", "content": line}], max_new_tokens)


def _answer(conversation: Conversation, asked: list[Message], max_new_tokens: int) -> None:
    shown: list[str] = []
    try:
        show(conversation.reply(asked, max_new_tokens), shown)
    except KeyboardInterrupt:
        report("(interrupted)")
    if shown:
        conversation.history = [*asked, {"role": "assistant", "content": "".join(shown)}]
