"""The chat templates that TRL ships, on a byte-level tokenizer, and a check of episodes against their own rendering."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from repairgym.envs.agents.tool_calls import ToolCall, read_calls, write_call
from repairgym.envs.agents.tools import native_tools

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^\uff5c<>]+\uff5c>|<(?:start|end)_of_\w+>|</assistant>|\[/?(?:INST|TOOL_\w+|ARGS)\]"
)
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "glm": ["<eos>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "llama": ["<|eot_id|>"],
}
"""The end tokens that a family declares. The rest get only an EOS, so the end of a turn must be found."""
QUESTION = [{"role": "user", "content": "Mend it."}]
CALL = ToolCall("view", {"path": "PATH"})


def save_tokenizer(folder, template, stops=("<eos>",), special=(), **settings):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<bos>", *stops, *special, *SPECIAL.findall(template)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": stops[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*map(tokenizer.token_to_id, stops)]}))
    return str(folder)


def save_shipped(folder, name, **settings):
    stops = next((own for family, own in STOPS.items() if family in name), ["<eos>"])
    return save_tokenizer(folder, (FOLDER / f"{name}.jinja").read_text(), stops, **settings)


def spell(chat, ids):
    return chat._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def demonstration(chat):
    """Two turns, and the same conversation as a chat template takes it, up to the second reply."""
    first, result = {"role": "assistant", "content": "FIRST"}, {"role": "user", "content": "RESULT"}
    stored = [first, result]
    if native_tools(chat.env):
        first = {"role": "assistant", "content": write_call(CALL, chat.env.agent.tool_format)}
        result = {"role": "tool", "content": "RESULT"}
        call = {"id": "call00000", "type": "function", "function": {"name": CALL.name, "arguments": CALL.arguments}}
        stored = [first | {"content": "", "tool_calls": [call]}, result | {"name": "view", "tool_call_id": call["id"]}]
    return chat.turns_of(QUESTION, [first, result, {"role": "assistant", "content": "SECOND"}]), [*QUESTION, *stored]


def faults_of(chat):
    """How a demonstration differs from what the template itself writes."""
    (first, second), stored = demonstration(chat)
    tools, faults = native_tools(chat.env), set()
    whole = chat._tokenizer.apply_chat_template(stored, tools=tools, tokenize=False, add_generation_prompt=True)
    prompt, reply, shown, last = (
        spell(chat, ids) for t in (first, second) for ids in (t.observation_ids, t.action_ids)
    )
    if "Mend it." not in prompt:
        return {"drops the prompt"}
    before_answer = shown.partition("RESULT")[2] + last.partition("SECOND")[0]
    if before_answer.rfind("<think>") > before_answer.rfind("</think>"):
        faults.add("trains inside thinking")
    if "RESULT" not in shown:
        return faults | {"drops results"}
    if tools and "PATH" in whole:
        call = whole[whole.rindex("view", 0, whole.index("PATH")) : whole.index("PATH")]
        if call not in reply and read_calls(whole.partition("Mend it.")[2], "hermes", {}) != [CALL]:
            return faults | {"calls in another format"}
    end = spell(chat, first.action_ids[-1:])
    closing = whole.removesuffix(shown).rpartition("PATH" if tools else "FIRST")[2]
    ours = reply.rpartition("PATH" if tools else "FIRST")[2]
    is_last_form = not tools and ours == end in ("<|return|>", "<eos>") and closing in ("<|end|>", "<|im_end|>")
    is_same = closing.endswith(end) if tools else closing.strip() == ours.strip()
    stops_there = first.action_ids[-1] in chat.stop_ids and second.observation_ids[0] not in chat.stop_ids
    if not (whole.endswith(shown) and (is_same or is_last_form) and stops_there):
        faults.add("ends a turn wrongly")
    return faults
