"""Finds the cases that are not independent of each other: duplicates, near duplicates, and members of one group.

The split uses this to keep related cases together, and a verdict uses it to count them once. Three hashes identify a
case. They are stored in lock files, baseline files and the journal, so they must never change.

- The input hash covers only the case's input, and ignores letter case. Attachments count by their content.
- The content hash also covers the other fields that the agent is shown. Exact duplicates share it.
- The wording hash is like the content hash, but also ignores spaces, punctuation and character width.

A group is a set of cases that share a value of `cases.group_by` or, without such a value, a content hash. A derived
case, such as a paraphrase, is also in the group of its source: the case that it was made from. The rows of a
log that continue one conversation are one group too.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise, product
from operator import itemgetter
from typing import Any

from rapidfuzz.distance import Levenshtein

from promptvet.cases.dialogues import Dialogue, SeenTurns, continuations, turns_in
from promptvet.cases.disjoint_sets import linked_sets
from promptvet.cases.fields import source_of, with_secret_goal
from promptvet.cases.reading import SCORING_FIELDS, variables
from promptvet.cases.typos import NEIGHBOURS, typo_families
from promptvet.config.settings import Settings
from promptvet_metrics import Case
from promptvet_metrics.attachments import with_paths
from promptvet_metrics.records import ATTACHMENT_MARK, as_text, digest, from_json, is_empty, labels_of, normal

# Two texts are near duplicates if they differ by one edit in this many letters, and by no more than MAX_EDITS.
CHARS_PER_EDIT = 8
MAX_EDITS = 8
# A larger cluster of near duplicates is taken for distinct cases filled in from a template, unless they are typos.
MAX_WORDINGS = 12
# A turn that more groups share is a standard question, asked about many documents. It marks no one conversation.
MAX_GROUPS_PER_TURN = 3
# A run of digits is cut to this length, because Python refuses to parse a very long integer.
MAX_DIGITS = 99
# A command compares each case many times, so what is worked out from a text is kept, for this many texts.
CACHED_TEXTS = 50_000


@dataclass(frozen=True)
class CaseIdentity:
    """The rules for which of an experiment's cases are the same. They depend on which fields the agent is shown.

    Attributes:
        prompt_fields: The fields that the prompts have placeholders for.
        by_input: Whether the input alone identifies a case, whatever the other fields hold.
        joined: Maps a group's name to the name of the merged group that `with_sources` put it in.
    """

    settings: Settings
    prompt_fields: list[str]
    by_input: bool
    joined: Mapping[str, str] = field(default_factory=dict)
    _contents: dict[tuple[str, str], str] = field(default_factory=dict, repr=False, compare=False)  # Hashes so far.

    @classmethod
    def of(cls, settings: Settings, prompt_fields: list[str], cases: Sequence[Case]) -> "CaseIdentity":
        """Returns the rules for an experiment with these cases."""
        # An agent that the user wrote gets every field, and we cannot tell which it reads. If most inputs are distinct,
        # we assume that only the input matters. Otherwise the cases may ask one question about many documents.
        by_input = settings.agent.is_own and 2 * len(set(map(input_hash, cases))) > len(cases)
        return cls(settings, prompt_fields, by_input)

    def with_sources(self, cases: Sequence[Case]) -> "CaseIdentity":
        """Returns a copy of the rules in which each derived case is in the same group as its source.

        Cases with the same source form one group even if the source has been deleted. A case that carries on the
        conversation of another is derived from that one.
        """
        sources = set(filter(None, map(source_of, cases)))
        continued = self._continued_groups(cases)
        if not sources and not continued:
            return self
        # Groups are merged through a graph in which each source is a node, called "id <its id>".
        links = [(self._unjoined_group(case), f"id {source_of(case)}") for case in cases if source_of(case)]
        links += [(self._unjoined_group(case), f"id {case.id}") for case in cases if case.id in sources]
        links += continued
        # A merged group takes the name of its original case's group. The name then stays the same as derived cases are
        # added, and a stored verdict still recognises the group.
        originals = {self._unjoined_group(case) for case in cases if case.id in sources and not source_of(case)}
        originals |= {earlier for earlier, _ in continued} - {later for _, later in continued}
        absent = {f"id {source}" for source in sources - {case.id for case in cases}}
        joined: dict[str, str] = {}
        for members in linked_sets(links):
            name_without_original = digest(min(absent.intersection(members) or members), 12)
            joined |= dict.fromkeys(members, min(originals.intersection(members), default=name_without_original))
        return replace(self, joined=joined)

    def shown(self, case: Case) -> dict[str, Any]:
        """Returns the fields, besides the input, that the agent is shown."""
        agent = self.settings.agent
        if agent.recorded:
            return {}
        case = with_paths(case)
        attachments = self.settings.cases.attachments
        if agent.is_own:
            bookkeeping = (*self.settings.cases.slices, self.settings.cases.group_by, *attachments)
            fields = variables(case, self.settings.cases.columns)
            return {name: value for name, value in fields.items() if name not in bookkeeping}
        names = list(self.prompt_fields)
        if agent.judge:
            names += [agent.judge, "context"]
        if agent.tools:
            names += ["tool_results", "tool_faults"]
        return {name: case.get(name) for name in names if name != "input" and name not in attachments}

    def content(self, case: Case) -> str:
        """Returns the content hash, which covers everything that the agent is shown. Exact duplicates share it."""
        text, shown = as_text(with_secret_goal(case).hashed_input), self.shown(case)
        key = text, digest(shown, 64)
        if key not in self._contents:
            self._contents[key] = digest([normal(text, ignore_case=True), shown], 12)
        return self._contents[key]

    def question(self, case: Case) -> str:
        """Returns a hash that is the same for cases that should have the same answer."""
        return input_hash(case) if self.by_input else self.content(case)

    def group(self, case: Case) -> str:
        """Returns the name of the case's group, which is a hash."""
        group = self._unjoined_group(case)
        return self.joined.get(group, group)

    def keys(self, cases: Iterable[Case]) -> set[str]:
        """Returns the content, group and input hashes of these cases. A run stores them to recognise repeats later."""
        return {key for case in cases for key in (self.content(case), self.group(case), input_hash(case))}

    def unrepeated(self, cases: Sequence[Case], seen: Sequence[Case], known: Collection[str] = ()) -> list[Case]:
        """Returns the cases that are not exact duplicates of a `seen` case, nor its turns, nor in its group.

        `known` holds the `keys` of further seen cases.
        """
        seen_keys = {*known, *self.keys(seen)}

        def is_repeat(case: Case) -> bool:
            if self.content(case) in seen_keys or self.group(case) in seen_keys:
                return True
            return self.by_input and input_hash(case) in seen_keys

        return self._without_turns_of(seen, [case for case in cases if not is_repeat(case)])

    def unseen(self, cases: Sequence[Case], seen: Sequence[Case], known: Collection[str] = ()) -> list[Case]:
        """Like `unrepeated`, but also leaves out the near duplicates of `seen` cases."""
        cases = self.unrepeated(cases, seen, known)
        copies = copies_among(list(map(self.as_text, cases)), list(map(self.as_text, seen)))
        return [case for case, near_copies in zip(cases, copies, strict=True) if not near_copies]

    def as_text(self, case: Case) -> Case:
        """Returns the case with everything that the agent is shown joined into its input, for fuzzy matching."""
        shown = [] if self.by_input else self.shown(case).values()
        return Case(case.id, " ".join(map(as_text, [with_secret_goal(case).hashed_text, *shown])), case.expected)

    def wording(self, case: Case) -> str:
        """Returns the `wording_hash` of all that the agent is shown."""
        return wording_hash(self.as_text(case).text)

    def near(self, cases: Sequence[Case]) -> list[list[str]]:
        """Returns the clusters of duplicates and near duplicates among the cases, as lists of ids."""
        return near_duplicates({case.id: self.as_text(case).text for case in cases}, labels_of(cases))

    def observations(self, cases: Sequence[Case]) -> dict[str, str]:
        """Returns the independent observation that each case is part of, by id."""
        return observations([self.as_text(case) for case in cases], {case.id: self.group(case) for case in cases})

    def _turns(self, case: Case) -> list[tuple[bool, str]]:
        """Returns whether the user speaks, and the `bare` text, for each turn. A shown field may hold earlier ones."""
        history = [turn for value in self.shown(case).values() for turn in turns_in(value)]
        turns = history + (turns_in(case.input) or [(True, with_secret_goal(case).text)])
        return [(is_user, bare(text + case.attachment_marks)) for is_user, text in turns]

    def _dialogue(self, case: Case) -> Dialogue:
        return tuple(text for _, text in self._turns(case))

    def _continued_groups(self, cases: Sequence[Case]) -> list[tuple[str, str]]:
        """Returns the pairs of groups in which the second carries on the conversation of the first.

        Cases with a value of `group_by` are left as their owner grouped them.
        """
        group_by = self.settings.cases.group_by
        rows = defaultdict(list)
        for case in cases:
            if not group_by or is_empty(case.get(group_by)):
                rows[self._dialogue(case)].append(case)
        pairs: list[tuple[str, str]] = []
        for dialogues in continuations(rows):
            earlier, later = (sorted(set(map(self.content, rows[dialogue]))) for dialogue in dialogues)
            if max(len(earlier), len(later)) <= MAX_GROUPS_PER_TURN:
                pairs += product(earlier, later)
        return pairs

    def _without_turns_of(self, seen: Sequence[Case], cases: list[Case]) -> list[Case]:
        """Returns the cases that are no part of the conversation in a `seen` case."""
        seen_turns = SeenTurns(map(self._dialogue, seen))
        if not seen_turns:
            return cases
        turns = list(map(self._turns, cases))
        dialogues = [tuple(text for _, text in case_turns) for case_turns in turns]
        # A scripted conversation has only the user's side.
        questions = [tuple(text for is_user, text in case_turns if is_user) for case_turns in turns]
        contained = seen_turns.contained(filter(None, dialogues + questions))
        kept = []
        for case, dialogue, asked in zip(cases, dialogues, questions, strict=True):
            answer = bare(as_text(case.expected or case.fields.get("output")))
            is_contained = dialogue in contained or (len(asked) > 1 and asked in contained)
            if not is_contained and not seen_turns.carry_on(dialogue, answer):
                kept.append(case)
        return kept

    def _unjoined_group(self, case: Case) -> str:
        """Returns the name of the case's group before derived cases are merged with their sources."""
        group_by = self.settings.cases.group_by
        value = with_paths(case, itemgetter("sha256")).get(group_by) if group_by else None
        return self.content(case) if is_empty(value) else digest(normal(value), 12)


class Wordings:
    """A growing set of texts, which checks each new text for duplicates. `cases generate` uses it to drop repeats."""

    def __init__(self) -> None:
        self._hashes: set[str] = set()
        self._texts: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, text: str, label: str) -> None:
        """Adds a text, with the label of its case."""
        self._hashes.add(wording_hash(text))
        self._texts[label, _numbers_in(text)].append(bare(text))

    def has(self, text: str) -> bool:
        """Returns whether a text with the same wording has been added."""
        return wording_hash(text) in self._hashes

    def has_near(self, text: str, label: str) -> bool:
        """Returns whether a near duplicate with the same label has been added."""
        letters = bare(text)
        return any(_is_near(letters, other) for other in self._texts[label, _numbers_in(text)])


def input_hash(case: Case) -> str:
    """Returns a hash of the case's input alone, whatever its upper and lower case."""
    return _input_hash(as_text(with_secret_goal(case).hashed_input))


@lru_cache(CACHED_TEXTS)
def _input_hash(text: str) -> str:
    return digest(normal(text, ignore_case=True), 12)


def wording_hash(text: str) -> str:
    """Returns a hash that is the same for texts that differ only in case, width, spaces or punctuation."""
    return digest([_numbers_in(text), bare(text)], 12)


def expectation_hash(case: Case) -> str:
    """Returns a hash of what a case asks and expects. Scores from two runs compare only where this is the same."""
    names = [name for name in case.fields if name.casefold().startswith("expected_") or name in SCORING_FIELDS]
    expectations = {name: from_json(case.fields[name]) for name in names if not is_empty(case.fields[name])}
    return digest([normal(with_secret_goal(case).hashed_input), normal(case.expected), expectations], 8)


@lru_cache(CACHED_TEXTS)
def bare(text: str) -> str:
    """Returns the text in lower case and normal width, without spaces or punctuation.

    "Where's my order?" becomes "wheresmyorder". A text that is nothing but punctuation is only trimmed.
    """
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold()) or text.strip()


def near_duplicates(texts: Mapping[str, str], labels: Mapping[str, str]) -> list[list[str]]:
    """Returns the clusters of near duplicates, as lists of ids. `texts` and their class `labels` are keyed by id.

    Near duplicates have the same label and the same numbers, and differ in at most one letter in eight:

    >>> texts = {"a": "Cancel order 12, please", "b": "cancel ordr 12 please!", "c": "Cancel order 13, please"}
    >>> near_duplicates(texts, dict.fromkeys(texts, "cancel"))
    [['a', 'b']]

    The typos of one sentence are a cluster too, however many they are.

    To avoid comparing every pair, the texts are sorted, once as written and once reversed, and each is compared with
    its neighbours. So a pair that differs at both ends can be missed.
    """
    # A wording is a label, the numbers in a text, and its letters.
    ids_by_wording = defaultdict(list)
    # The wordings that could be typos of each other, as they share a label and numbers, by their letters.
    comparable: defaultdict[tuple[str, str], dict[str, tuple[str, str, str]]] = defaultdict(dict)
    for case_id, text in sorted(texts.items()):
        label, numbers, letters = labels[case_id], _numbers_in(text), _letters_in(text)
        ids_by_wording[label, numbers, letters].append(case_id)
        comparable[label, _sure_numbers_in(text)][letters] = label, numbers, letters
    links = []
    for direction in (1, -1):
        ordered = sorted(ids_by_wording, key=lambda wording: (wording[:2], wording[2][::direction]))
        for index, wording in enumerate(ordered):
            for neighbour in ordered[index + 1 : index + 1 + NEIGHBOURS]:
                if neighbour[:2] == wording[:2] and _is_near(wording[2], neighbour[2]):
                    links.append((wording, neighbour))
    clusters = [wordings for wordings in linked_sets(links, ids_by_wording) if 1 < len(wordings) <= MAX_WORDINGS]
    for by_letters in comparable.values():
        clusters += [[by_letters[letters] for letters in family] for family in typo_families(by_letters)]
    joined = linked_sets([link for cluster in clusters for link in pairwise(cluster)], ids_by_wording)
    id_sets = [[case_id for wording in cluster for case_id in ids_by_wording[wording]] for cluster in joined]
    return [sorted(ids) for ids in id_sets if len(ids) > 1]


def copies_among(cases: Sequence[Case], others: Sequence[Case]) -> list[list[int]]:
    """Returns, for each of `cases`, the indexes of its duplicates and near duplicates in `others`."""
    copies: list[list[int]] = [[] for _ in cases]
    if not cases or not others:
        return copies
    for positions in _near_positions([*cases, *others]):
        among_others = [position - len(cases) for position in positions if position >= len(cases)]
        for position in positions:
            if position < len(cases):
                copies[position] = among_others
    return copies


def observations(texts: Sequence[Case], groups: Mapping[str, str]) -> dict[str, str]:
    """Maps each case's id to its independent observation: the unit that a significance test counts once.

    The observation is normally the case's group, from `groups`. Near duplicates all take the smallest of their groups'
    names. Their whole groups are not merged, or a greeting that every customer sends would merge them all.
    """
    observation_by_id = dict(groups)
    for positions in _near_positions(texts):
        ids = [texts[position].id for position in positions]
        observation_by_id |= dict.fromkeys(ids, min(groups[case_id] for case_id in ids))
    return observation_by_id


def _near_positions(cases: Sequence[Case]) -> list[list[int]]:
    """Returns the `near_duplicates` by position, since cases from several files may share ids."""
    numbered = [replace(case, id=str(position)) for position, case in enumerate(cases)]
    id_sets = near_duplicates({case.id: case.text + case.attachment_marks for case in numbered}, labels_of(numbered))
    return [sorted(map(int, ids)) for ids in id_sets]


@lru_cache(CACHED_TEXTS)
def _letters_in(text: str) -> str:
    return bare(ATTACHMENT_MARK.sub("", text))


@lru_cache(CACHED_TEXTS)
def _numbers_in(text: str) -> str:
    """Returns the numbers in a text, as in "12 7" for "order 012, item 7". Near duplicates must agree on them."""
    return " ".join(str(int(digits[:MAX_DIGITS])) for digits in re.findall(r"\d+", text))


@lru_cache(CACHED_TEXTS)
def _sure_numbers_in(text: str) -> str:
    """Like `_numbers_in`, but without any lone digit that touches a letter, which may be a typo."""
    # A pattern that starts with the digit is several times as fast as one that starts by looking behind.
    lone_digit = r"\d(?<!\d\d)(?!\d)(?i:(?<=[a-z]\d)|(?=[a-z]))"
    return _numbers_in(re.sub(lone_digit, "", text))


def _is_near(first: str, second: str) -> bool:
    """Returns whether two `bare` texts are within the edit distance that their length allows."""
    max_edits = min(MAX_EDITS, max(len(first), len(second)) // CHARS_PER_EDIT)
    return Levenshtein.distance(first, second, score_cutoff=max_edits) <= max_edits
