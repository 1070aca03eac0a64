"""A frontier model as the agent and its judge. It is asked through files, each with one prompt and many cases.

Its answers to the cases of one file are therefore not independent calls.
"""

import re
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, wait
from typing import NamedTuple

from experiments.benchmarks.harness.frontier import ask_through_files
from experiments.benchmarks.harness.servers import RecordingProxy
from promptvet_metrics.records import digest

# A batch is complete once no call has come for this long.
GATHER_SECONDS = 2
# A judge's calls are further apart, as each follows an answer of the agent.
JUDGE_GATHER_SECONDS = 6
MAX_FILE_CHARS = 90_000
INSTRUCTIONS = """\
Below are a prompt and some numbered inputs. Each input is the user's next message after the prompt, in a conversation \
of its own. For each, write the whole reply that you would give as the model that had been sent this prompt and this \
input alone.

- Answer each input independently. Let no other input, and no other answer of yours, influence it.
- Answer by reasoning alone. Run no code, use no tools, and look nothing up.
- Answer every input, in this form, with nothing else between the tags:

<answer 1>the reply to input 1</answer>
<answer 2>the reply to input 2</answer>
"""
# A judge's last message starts with the rubric, which a file holds only once.
RUBRIC = re.compile(r"\s*<rubric>.*?</rubric>\s*", re.DOTALL)
ANSWER = re.compile(r"<answer (\d+)>((?:(?!<answer ).)*?)</answer(?: \1)?>", re.DOTALL)


class _Call(NamedTuple):
    messages: list
    reply: Future

    @property
    def rubric(self):
        """The start of a judge's last message. It is empty for the agent."""
        match = RUBRIC.match(self.messages[-1]["content"])
        return match[0] if match else ""

    @property
    def input(self):
        """The rest of the last message."""
        return self.messages[-1]["content"].removeprefix(self.rubric)


class FrontierAgent(RecordingProxy):
    """One run's way to the frontier agent. Each case's answer is recorded as if it had been a call of its own."""

    # High enough for a whole batch of the search to be in flight at once.
    concurrency = 512

    def __init__(self, options, task, count_tokens):
        super().__init__(options, task)
        self._work = options.work
        self._task = task
        self._count_tokens = count_tokens
        self._gathered = []
        self._agent_replies = []
        self._gathering = threading.Lock()
        self._is_open = True

    def __exit__(self, *exception):
        self._is_open = False
        super().__exit__(*exception)

    def _ask_model(self, request):
        """Waits for the answer. The last call to arrive sends the whole batch."""
        call = _Call(request["messages"], Future())
        if call.rubric:
            # One file then judges the answers of all the batch's prompts, however far apart they come.
            time.sleep(GATHER_SECONDS)
            wait(self._agent_replies.copy())
        else:
            self._agent_replies.append(call.reply)
        with self._gathering:
            self._gathered.append(call)
        time.sleep(JUDGE_GATHER_SECONDS if call.rubric else GATHER_SECONDS)
        with self._gathering:
            if self._gathered[-1:] == [call]:
                for calls in _by_file(self._gathered):
                    threading.Thread(target=self._ask_until_answered, args=[calls], daemon=True).start()
                self._gathered = []
        return call.reply.result()

    def _ask_until_answered(self, calls):
        """Asks about one prompt's calls, and again, in a new file, about any that the reply left out."""
        name = ""
        try:
            while calls:
                request = _request_text(calls)
                name = f"{self._task}-agent-{digest([name, request], 16)}.txt"
                reply = ask_through_files(self._work, name, request, lambda: self._is_open)
                answers = {int(number): text.strip() for number, text in ANSWER.findall(reply)}
                for number, call in enumerate(calls, 1):
                    if text := answers.get(number):
                        tokens_in = sum(self._count_tokens(message["content"]) for message in call.messages)
                        tokens = [tokens_in, self._count_tokens(text)]
                        call.reply.set_result({"text": text, "tokens": tokens, "cut": False})
                calls = [call for call in calls if not call.reply.done()]
        except Exception as error:
            for call in calls:
                if not call.reply.done():
                    call.reply.set_exception(LookupError(f"{name}: {error}"))


def _by_file(calls):
    """Yields the calls of each request file. They share a prompt and any rubric, and are shuffled by their hashes."""
    by_prompt = defaultdict(list)
    for call in sorted(calls, key=lambda call: digest(call.messages, 16)):
        by_prompt[digest(call.messages[:-1], 16), call.rubric].append(call)
    for first, *others in by_prompt.values():
        in_file = [first]
        for call in others:
            if len(_request_text([*in_file, call])) > MAX_FILE_CHARS:
                yield in_file
                in_file = []
            in_file.append(call)
        yield in_file


def _request_text(calls):
    prompt = "".join("<{role}>\n{content}\n</{role}>\n".format(**message) for message in calls[0].messages[:-1])
    if rubric := calls[0].rubric:
        prompt += f"\nEvery input starts with this text, which is given only here:\n\n{rubric.strip()}\n"
    inputs = [f"<input {number}>\n{call.input}\n</input>\n" for number, call in enumerate(calls, 1)]
    return "\n".join([INSTRUCTIONS, f"<prompt>\n{prompt}</prompt>\n", *inputs, f"Give all {len(calls)} answers.\n"])
