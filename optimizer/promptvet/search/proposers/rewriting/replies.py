"""Reads a proposer's reply. One with none of the markup that was asked for is the whole new instruction."""

import re
from dataclasses import replace

from promptvet.results.reasons import english
from promptvet.search.recipe import Part
from promptvet_metrics.values import quote

THOUGHTS = ("findings", "suspects", "reasoning", "analysis", "thinking", "thought")
WHOLE = ("new_instruction", "instruction", "new_prompt")
# The most text that can stand beside a rule's tags, if they are markup and not a prompt's own.
CHATTER_CHARS = 200

_FENCE = re.compile(
    r"(.*?)^(```+|~~~+) *(?:|te?xt|plaintext|markdown|md|prompt|jinja2?) *\n(.*)\n\2 *$(.*)", re.S | re.M
)
_ABOUT_A_PROMPT = re.compile(r"prompt|instruction|version|提示词|指令|版本", re.I)
_OPENING = re.compile(
    r"\A(?:sure|certainly|of course|okay|here|below|好的|以下|下面|这是)[^\n]*"
    r"(?:prompt|instruction|version|提示词|指令|版本)[^\n]*[:：]\s*\n",
    re.I,
)
_CLOSING = re.compile(
    r"\n\s*\n(?:let me know|i hope|hope this|this (?:version|should)|希望|如需|如果需要)[^\n]*\Z", re.I
)
_ESCAPE_CODE = re.compile(r"\\u[0-9a-f]{4}|\\U[0-9a-f]{8}|\\x[89a-f][0-9a-f]|&#x?[0-9a-f]{3,6};", re.I)
_LEFTOVER = re.compile(
    rf'</?(?:{"|".join([*WHOLE, *THOUGHTS[:2], "edit", "old", "new"])})>|\[\[ ## |\A```.*```\Z|\A\{{\s*"', re.S
)


class UnusableReply(Exception):
    pass


def tagged(name: str, reply: str) -> list[str]:
    return [each.strip() for each in re.findall(rf"<{name}>(.*?)</{name}>", reply, re.S)]


def findings_in(reply: str) -> str:
    return next((found[0] for name in THOUGHTS if name != "suspects" and (found := tagged(name, reply))), "")


def suspects_in(reply: str) -> dict[int, str]:
    lines = "\n".join(tagged("suspects", reply))
    return {int(n): why.strip() for n, why in re.findall(r"^\W*(?:case )?(\d{1,9})\W*?[:：](.+)", lines, re.M | re.I)}


def changed_by(reply: str, part: Part) -> Part:
    """Raises UnusableReply. Tags that the instruction itself holds are its text, and no markup."""
    current, reply = part.instruction_with_rules, re.sub(r"\r\n?", "\n", reply)
    for name in WHOLE:
        if f"<{name}>" not in current and (whole := re.match(rf".*<{name}>(.*)</{name}>", reply, re.S)):
            return _rewritten(part, whole[1])
    reply = _bare(reply, current)
    edits, rules = ([] if f"<{name}>" in current else tagged(name, reply) for name in ("edit", "rule"))
    if not edits and (not rules or len(re.sub(r"<rule>.*?</rule>", "", reply, flags=re.S)) > CHATTER_CHARS):
        return _rewritten(part, reply)
    if edits:
        for edit in edits:
            current = _edited(current, edit)
        part = replace(part.rewritten(_checked(current, part)), rules=())
    new = [_checked(each, part) for each in dict.fromkeys(rules) if each and part.syntax.escape(each) not in current]
    return replace(part, rules=(*part.rules, *new))


def _bare(reply: str, current: str) -> str:
    """Without the proposer's thoughts. They start a line, unlike tags that an instruction speaks of."""
    names = "|".join(name for name in THOUGHTS if f"<{name}>" not in current)
    return re.sub(rf"^\s*(?:<({names})>.*?</\1>\s*)+", "", reply, flags=re.S | re.M).strip()


def _rewritten(part: Part, text: str) -> Part:
    current = part.instruction_with_rules
    text = _checked(_without_chatter(text.strip(), current), part)
    return replace(part.rewritten(text + current[len(current.rstrip("\n")) :]), rules=())


def _without_chatter(text: str, current: str) -> str:
    """A fence holds the instruction if what is around it only speaks of it. Otherwise it is the instruction's own."""
    if fenced := _FENCE.fullmatch(text):
        before, body, after = fenced[1].strip(), fenced[3].strip(), fenced[4].strip()
        is_own = "```" in before or (before in current if before else current.startswith(fenced[2]))
        speaks_of_it = len(before) <= CHATTER_CHARS and _ABOUT_A_PROMPT.search(before)
        if not is_own and (speaks_of_it or len(body) > len(before + after)):
            return body
    if (opening := _OPENING.match(text)) and opening[0].strip() not in current:
        return _CLOSING.sub("", text[opening.end() :]).strip("-\n ")
    return text


def _edited(text: str, edit: str) -> str:
    old, new = ((tagged(name, edit) or [""])[0] for name in ("old", "new"))
    if not old or text.count(old) != 1:
        raise UnusableReply(english("trial.why_no_passage", text=quote(old, 60)))
    start = text.index(old)
    before, after = text[:start], text[start + len(old) :]
    if new or (before and not before[-1].isspace()):
        return before + new + after
    # The break after a deleted passage goes with it, or for the last passage the one before it.
    return before + after.lstrip() if after.strip() else before.rstrip() + after


def _checked(text: str, part: Part) -> str:
    current = part.instruction_with_rules
    if not text.strip():
        raise UnusableReply(english("trial.why_empty"))
    if any(each not in current for each in _LEFTOVER.findall(text)):
        raise UnusableReply(english("trial.why_wrapped", text=quote(text, 60)))
    if any(each not in current for each in _ESCAPE_CODE.findall(text)):
        raise UnusableReply(english("trial.why_escaped", text=quote(text, 60)))
    return text
