"""Makes sure that every message's role reaches the model, or refuses the conversation."""

from kvext.errors import InputError
from kvext.text.chat_format import ChatFormat
from kvext.text.messages import USUAL_ROLES, Message


def check_roles(chat_format: ChatFormat, messages: list[Message]) -> None:
    """Refuse a message that the template would drop, or show under a header of no meaning."""
    known = set(USUAL_ROLES)
    follows_call = False
    for index, message in enumerate(messages):
        role = message["role"]
        if role not in known and not chat_format.probes.knows_role(message):
            raise InputError(
                f"messages.{index}.role is {role!r:.40}, which this model's chat template does "
                f"not know: use one of {', '.join(USUAL_ROLES)}"
            )
        known.add(role)
        if role != "tool":
            follows_call = "tool_calls" in message
        elif chat_format.renders_results and not (
            follows_call or chat_format.renders_results_without_calls
        ):
            raise InputError(
                f"messages.{index} is a tool's result, which this model's chat template "
                f"takes only after a message with tool_calls"
            )


def fit_system_messages(
    chat_format: ChatFormat, messages: list[Message], has_tools: bool
) -> list[Message]:
    """Return the messages in a form in which the template shows every system message.

    If the template would drop the opening system message, its text is moved to the start of a
    user's message. If the template would drop a later system message, the conversation is refused.
    """
    roles = [message["role"] for message in messages]
    has_first = roles[0] == "system"
    n_later = min(roles[1:].count("system"), 2)
    last_role = roles[-1] if roles[-1] in ("assistant", "tool") else "user"
    renders = chat_format.renders_system_messages
    if n_later and not renders(has_first, n_later, last_role, has_tools):
        raise InputError("this model's chat template takes system messages only at the start")
    if not has_first:
        return messages

    system, *rest = messages
    if "user" not in roles:
        if system["content"] and not chat_format.probes.shows_system_before(rest):
            raise InputError(
                "this model's chat template drops a system message unless a user's message follows"
            )
        return messages
    if renders(True, 0, last_role, has_tools):
        return messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    # Mistral-Nemo's template joins the system message to the last message, if that is the user's.
    # Using the same place keeps the start of the prompt the same while the model calls tools.
    index = users[-1] if renders(True, 0, "user", has_tools) else users[0]
    if system["content"]:
        rest[index] = rest[index] | {"content": f"{system['content']}\n\n{rest[index]['content']}"}
    return rest
