"""These run the real SmolLM2-135M, which is downloaded on first use."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from promptvet.models.local import BatchDecoder, DecodeJob, LocalModel, next_batch

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "You are a geography teacher. Answer in as few words as you can. " * 4}
CHATS = [[SYSTEM, {"role": "user", "content": f"What is the capital of {place}?"}] for place in ("France", "Japan")]
CHATS += [[SYSTEM, {"role": "user", "content": "Name the longest river that flows through the north of Africa."}]]


@pytest.fixture(scope="module")
def loaded():
    return AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def test_a_packed_batch_equals_plain_generation_and_reads_its_prefix_once(loaded):
    tokenizer, model = loaded
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=False) for each in CHATS]
    plain = [model.generate(torch.tensor([each]), max_new_tokens=6)[0, len(each) :] for each in prompts]
    engine, read = LocalModel(tokenizer, model), []
    with (
        model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel())),
        ThreadPoolExecutor() as pool,
    ):
        replies = list(pool.map(lambda chat: engine.complete(chat, {"max_tokens": 6}, 0), CHATS))
    assert [each.output for each in replies] == tokenizer.batch_decode(plain, skip_special_tokens=True)
    assert sum(read) < 2 * len(prompts[0])


def test_a_chat_template_gets_its_switches(loaded, monkeypatch):
    tokenizer, model = loaded
    thinking = "{% if enable_thinking is not defined or enable_thinking %}Think. {% endif %}"
    monkeypatch.setattr(tokenizer, "chat_template", thinking + tokenizer.chat_template)
    engine, off = LocalModel(tokenizer, model), {"chat_template_kwargs": {"enable_thinking": False}}
    usual, without = (engine.complete(CHATS[0], {"max_tokens": 1} | each, 0) for each in ({}, off))
    assert without.input_tokens < usual.input_tokens


def test_a_prompt_that_joins_a_running_batch_gets_its_plain_reply(loaded, monkeypatch):
    monkeypatch.setattr("promptvet.models.local.REFILL_AFTER_STEPS", 3)
    tokenizer, model = loaded
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=False) for each in CHATS]
    jobs = [
        DecodeJob(each, most, lambda reply: False, None, None) for each, most in zip(prompts, (6, 2, 6), strict=True)
    ]
    jobs[0], jobs[2] = jobs[2], jobs[0]
    late = [jobs[2]]
    BatchDecoder(model).run(jobs[:2], lambda prefix, held: [late.pop()] if late else [])
    for job in jobs:
        plain = model.generate(torch.tensor([job.prompt]), max_new_tokens=job.max_tokens)
        assert job.reply == plain[0, len(job.prompt) :].tolist()


def test_sampling_repeats_for_one_attempt_and_differs_between_attempts(loaded):
    engine, params = LocalModel(*loaded), {"temperature": 2, "top_p": 0.95, "max_tokens": 5}
    first, again, other = (engine.complete(CHATS[0], params, attempt).output for attempt in (0, 0, 1))
    assert first == again != other


def test_a_stop_text_ends_the_reply(loaded):
    reply = LocalModel(*loaded).complete(CHATS[0], {"stop": ["Paris"]}, 0)
    assert ("Paris" in reply.output, reply.truncated, reply.output_tokens < 12) == (False, False, True)


def test_a_batch_holds_the_requests_that_share_a_prefix():
    jobs = [DecodeJob([n % 2] * 400 + [n] * 20, 1, bool, None, torch.Generator()) for n in range(2, 18)]
    assert next_batch(jobs) == jobs[::2]


def test_eval_on_the_real_model(project):
    project.write("prompt.md", "Answer in one short sentence.")
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
    project.write("c.jsonl", [{"input": f"What is the capital of {k}?", "expected": v} for k, v in capitals.items()])
    project.configure(
        model=f"local/{NAME}", params={"max_tokens": 12}, cases="c.jsonl", metrics={"city": {"type": "contains"}}
    )
    result = project.eval("--split", "all").json
    assert (result["summary"]["score"], result["spent"]["calls"]) == (1, 4)
