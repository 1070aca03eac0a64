"""A minimal coding agent: `python3 coder.py TASK` does the task in the current folder, with one request to a model.

It reads OPENAI_BASE_URL, OPENAI_MODEL and, if the server needs a key, OPENAI_API_KEY.
"""

import json
import os
import re
import sys
from pathlib import Path
from urllib.request import Request, urlopen

SKILLS = Path(".agent/skills")
INSTRUCTIONS = """\
You are a coding agent. Do the user's task in the repository below. You cannot run anything or ask questions.

Reply with the whole new content of each file that you change or add, in the form below, and then a one-line summary.

<file path="folder/name.py">
the content
</file>"""
FILE_BLOCK = re.compile(r'<file path="([^"]+)">\n(.*?)</file>', re.DOTALL)


def shown(folder):
    """Returns the files in a folder as the model reads them, without hidden ones and caches."""
    blocks = []
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not any(step.startswith((".", "__pycache__")) for step in path.relative_to(folder).parts):
            blocks.append(f'<file path="{path.as_posix()}">\n{path.read_text("utf-8", "replace")}</file>')
    return "\n".join(blocks)


def system_prompt():
    sections = [INSTRUCTIONS]
    if Path("AGENTS.md").is_file():
        sections.append("Follow the repository's AGENTS.md.")
    if skills := shown(SKILLS):
        sections.append(f"# Skills\n\nFollow those that apply to the task.\n\n{skills}")
    sections.append(f"# Repository\n\n{shown(Path())}")
    return "\n\n".join(sections)


def ask(system, task):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    body = json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages}).encode()
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    url = f"{os.environ['OPENAI_BASE_URL'].rstrip('/')}/chat/completions"
    with urlopen(Request(url, body, headers)) as response:
        return json.load(response)["choices"][0]["message"]["content"] or ""


def main(task):
    if not (os.environ.get("OPENAI_BASE_URL") and os.environ.get("OPENAI_MODEL")):
        sys.exit("Set OPENAI_BASE_URL and OPENAI_MODEL to an OpenAI-compatible server and one of its models.")
    reply = ask(system_prompt(), task)
    for name, content in FILE_BLOCK.findall(reply):
        path = Path(name).resolve()
        if Path.cwd().resolve() not in path.parents:
            print(f"Skipped {name}, which is outside the repository.")
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, "utf-8")
        print(f"Wrote {name}.")
    print(FILE_BLOCK.sub("", reply).strip())


if __name__ == "__main__":
    main(sys.argv[1])
