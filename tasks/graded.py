"""Questions with a right answer: the five tasks of ChatCORE, and the user's own."""

import re
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from pathlib import Path

from nanochat.common.errors import UserError
from nanochat.data import chat_formats
from nanochat.data.conversation import Message, is_learned, parts_of, spelled, split_calls, with_calls
from nanochat.evals.chat import ChatTask, Problem
from nanochat.evals.generation import Question
from tasks import custom, gsm8k
from tasks.standard import ChatSet

# GSM8K's mark ends the reply. In sets made from it, such as MetaMathQA, a last line may repeat the number.
FINAL_MARK = re.compile(r"#### (-?[0-9.,]*[0-9])\.?(\n.* \1\.?)?\s*\Z")
NUMBERED_HEADING = re.compile(r"^#{4,} [0-9][0-9.]*[.)] +\S.*", re.MULTILINE)  # Markdown's, as in "#### 1. Mix"


def standard(name: str, limit: int | None = None, split: str = "test") -> ChatTask:
    """One of the five tasks of ChatCORE, with at most `limit` problems. Its own file says how it is graded."""
    conversations = ChatSet(name, split, limit)
    grading = conversations.data_set.grading
    assert grading, f"{name} has no right answers"
    problems = [grading.to_problem(conversations.row(index)) for index in range(len(conversations))]
    return ChatTask(name, problems, grading.check, grading.baseline)


# The user's own questions


@dataclass(frozen=True)
class OwnTask(ChatTask):
    notes: list[str] = field(default_factory=list)  # on what was skipped, for the command to print


def own(files: list[str], limit: int | None = None) -> OwnTask:
    """For chat_eval and chat_rl, from conversations that end with the right reply."""
    reading = custom.read(files, _require_right_reply)
    problems = []
    for entry in reading.entries[:limit]:
        *messages, reply = entry.messages
        problems.append(Problem([with_calls(message) for message in messages], key=spelled(reply)))
    return OwnTask(_task_name(files), problems, check=is_same_answer, notes=reading.notes)


def _task_name(files: list[str]) -> str:
    return "+".join(Path(file).stem for file in files)


def is_same_answer(right_reply: str, reply: str) -> bool:
    """By the marked number if the right reply ends with one, and else by the whole text but for white space."""
    mark = FINAL_MARK.search(right_reply)
    if mark:
        number = mark[1].replace(",", "")
        written = gsm8k.marked_number(NUMBERED_HEADING.sub("", reply))
        return written is not None and _value(written) == _value(number)
    return reply.split() == right_reply.split()


def _value(number: str) -> Decimal | str:
    """So that 2.50 is 2.5. What is no number, such as 1.2.3, stays text."""
    try:
        return Decimal(number)
    except InvalidOperation:
        return number


def read_questions(file: str, notes: list[str] | None = None) -> list[Question]:
    """For decode_eval. A row may have a `kind`. What was skipped is added to `notes`."""
    reading = custom.read([file], _require_right_reply)
    if notes is not None:
        notes += reading.notes
    questions = []
    for entry in reading.entries:
        *messages, reply = entry.messages
        questions.append(Question(str(entry.fields.get("kind", "question")), messages, spelled(reply)))
    return questions


def _require_right_reply(messages: list[Message]) -> None:
    if not is_learned(messages[-1]):
        raise UserError("The conversation does not end with the right reply. Add it, with a weight of 1 if it has any.")


# Version 1 of the reader. Only an RL run that began under it goes on by these rules.


def own_by_version_1(files: list[str]) -> OwnTask:
    """It heeded only `messages`, and no weight. Any <<a=b>> was a call, and a right reply was its text parts."""
    problems = []
    for entry in custom.read(files, require=lambda messages: None).entries:
        *messages, reply = chat_formats.read_messages(entry.fields.get("messages", entry.messages))
        for message in messages:
            if message["role"] == "assistant" and isinstance(message["content"], str):
                message["content"] = split_calls(message["content"])
        key = "".join(part["text"] for part in parts_of(reply) if part["type"] == "text")
        problems.append(Problem(messages, key))
    return OwnTask(_task_name(files), problems, check=_is_same_answer_by_version_1)


def _is_same_answer_by_version_1(right_reply: str, reply: str) -> bool:
    number = gsm8k.marked_number(right_reply)
    return gsm8k.has_number(number, reply) if number else reply.split() == right_reply.split()
