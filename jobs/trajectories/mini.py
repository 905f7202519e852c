"""mini-swe-agent's conventions: how a reply in plain text holds its command, and how a command submits."""

import re

from repairgym.envs.mini_swe_agent import SUBMIT

NAME, TOOL = "mini-swe-agent", "bash"
MARKER = re.compile(f"{SUBMIT}|MINI_SWE_AGENT_FINAL_OUTPUT")
"""What a command prints to submit. The second is that of the first releases."""
NOT_EXECUTED = "action was not executed"
_ACTIONS = (
    r"```mswea_bash_command\s*\n(.*?)\n```",
    r"<mswea_bash_command>(.*?)</mswea_bash_command>",
    r"```bash\s*\n(.*?)\n```",
    r"<bash_code>(.*?)</bash_code>",
)
_ECHO = rf"""(?:echo|printf) +(?:-\w+ +)?["']?(?:{MARKER.pattern})(?:\\n)?["']?[ \t]*"""
_SEPARATOR = r"(?:&&|;|\n)"
_SHOWS_THE_PATCH = re.compile(r"\s*(?:(?:cat|cd|git add|git diff)\b[^<>|&`$]*)?")


def command_in(text: str) -> str | None:
    """The command of a reply that was saved without its actions. A reply with several was refused, and ran none."""
    for pattern in _ACTIONS:
        if found := re.findall(pattern, text, re.DOTALL):
            return str(found[0]).strip() if len(found) == 1 else None
    return None


def prose_of(text: str, command: str) -> str:
    """A reply without the block or the tags that hold its command. Other code that it quotes stays."""
    blocks = list(re.finditer(rf"(?:```[\w-]*|<[\w-]+>)\s*{re.escape(command)}\s*(?:```|</[\w-]+>)", text))
    if not blocks:
        return text.strip()
    block = next((each for each in blocks if "mswea" in each[0]), blocks[-1])
    return "\n".join(filter(None, [text[: block.start()].strip(), text[block.end() :].strip()]))


def split_submission(command: str) -> tuple[str, bool]:
    """The work that a command does beside submitting and showing the patch, and whether it asks to submit."""
    if not re.search(_ECHO, command):
        return command, False
    work = re.sub(rf"(?:^|{_SEPARATOR})\s*{_ECHO}\s*;?\s*\Z", "", command)
    work = re.sub(rf"(^\s*|{_SEPARATOR}\s*){_ECHO}{_SEPARATOR}\s*", r"\1", work).strip()
    is_idle = all(_SHOWS_THE_PATCH.fullmatch(part) for part in re.split(_SEPARATOR, work))
    return "" if is_idle else work, True
