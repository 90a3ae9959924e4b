"""`kvext chat`: reads messages and commands, and prints the replies."""

import re
import sys
from argparse import Namespace

from kvext.cli import pipes, reading
from kvext.cli.conversation import Conversation
from kvext.cli.flags import (
    load_adapter,
    load_model,
    search_options,
    speculative_options,
    system_messages,
)
from kvext.cli.terminal import report
from kvext.errors import CacheFullError, InputError
from kvext.system import console
from kvext.text.messages import Message
from kvext.text.reply_parser import ParsedReply

_HELP = (
    "/undo takes back the last exchange, /retry answers again, /clear starts afresh, "
    "/image FILE adds an image to your next message, "
    "/save FILE and /load FILE keep a chat, /quit leaves"
)
_FILE_COMMAND = re.compile(
    r"""/(?P<verb>image|save|load)\s+(?P<quote>["']?)(?P<path>.+)(?P=quote)"""
)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a bad byte


def run(flags: Namespace) -> int:
    model = load_model(flags)
    conversation = Conversation(model, system_messages(flags), search_options(flags))
    conversation.set_speculation(speculative_options(flags, model))
    if flags.adapter is not None:
        conversation.set_adapter(load_adapter(model, flags.adapter), flags.adapter)
    read_typed = reading.from_terminal() if sys.stdin.isatty() else None
    if read_typed:
        report(_HELP)
    while True:
        try:
            line = read_typed() if read_typed else pipes.read_line(conversation.max_length)
            line = line.strip()
            if line == "/quit":
                return 0
            _handle_line(conversation, line, flags.max_new_tokens)
        except EOFError:
            return 0
        except KeyboardInterrupt:
            if not read_typed:
                raise
            report("\n(/quit or Ctrl-D leaves)")
        except (InputError, CacheFullError, OSError) as error:
            if console.has_lost_reader(error):
                raise
            report(f"{error}; the conversation is unchanged")


def _handle_line(conversation: Conversation, line: str, max_new_tokens: int) -> None:
    history = conversation.history
    file_command = _FILE_COMMAND.fullmatch(line)
    if line == "/undo" and conversation.next_images:
        conversation.next_images.pop()
        report("(image removed)")
    elif line in ("/undo", "/retry") and not history:
        report(f"there is nothing to {line[1:]}")
    elif line == "/undo":
        del history[-2:]
        report("(undone)")
    elif line == "/clear":
        history.clear()
        conversation.next_images.clear()
        report("(cleared)")
    elif line == "/retry":
        _answer(conversation, history[:-1], max_new_tokens)
    elif file_command and file_command["verb"] == "image":
        conversation.add_image(file_command["path"])
        report("(image added to your next message)")
    elif file_command and file_command["verb"] == "save":
        conversation.save(file_command["path"])
        report("(saved)")
    elif file_command:
        conversation.load(file_command["path"])
        report("(loaded)")
    elif reading.COMMAND.fullmatch(line):
        report(f"{_HELP}; put a message that looks like a command in quotes")
    elif _UNDECODED_BYTE.search(line):
        raise InputError(f"the line is not {sys.stdin.encoding} text")
    elif line:
        _answer(conversation, [*history, conversation.next_message(line)], max_new_tokens)
        if conversation.history is not history:
            conversation.next_images.clear()


def _answer(conversation: Conversation, messages: list[Message], max_new_tokens: int) -> None:
    """Print the reply to the messages, and make them and the reply's content the history.

    Ctrl-C keeps what there is of the reply. If there is nothing yet, the history is unchanged.
    """
    parsed = ParsedReply([])
    try:
        prompt = conversation.prompt(messages, max_new_tokens)
        reply = conversation.new_reply(prompt, max_new_tokens)
        parsed = ParsedReply(reply.parts)  # This list grows as the reply does.
        conversation.print_reply(prompt, reply)
    except KeyboardInterrupt:
        report("(interrupted)")
        if not parsed.parts:
            return
    conversation.history = [*messages, {"role": "assistant", "content": parsed.content}]
