"""Made-up support tickets, for benchmarks that time promptvet. A third are in Chinese, and no two are alike in size."""

import random
import zlib
from itertools import accumulate
from string import ascii_lowercase

WORDS_IN_A_LANGUAGE = 8000
CHANNELS = ("mail", "chat", "phone", "web")


class _Language:
    """Random words, of which a few are common and most are rare, as in real text."""

    def __init__(self, letters, longest_word, space, stops, greeting):
        rng = random.Random(0)
        lengths = (rng.randint(1, longest_word) for _ in range(WORDS_IN_A_LANGUAGE))
        self._words = ["".join(rng.choices(letters, k=length)) for length in lengths]
        self._weights = list(accumulate(1 / rank for rank in range(1, WORDS_IN_A_LANGUAGE + 1)))
        self._space, self._stops, self._greeting = space, stops, greeting

    def text(self, rng, characters):
        """Returns sentences of at least that many characters. Some have a number, and some texts share an opening."""
        text = self._greeting if rng.random() < 0.3 else ""
        while len(text) < characters:
            words = rng.choices(self._words, cum_weights=self._weights, k=rng.randint(4, 16))
            if rng.random() < 0.2:
                words.insert(2, str(rng.randrange(100_000)))
            text += self._space.join(words).capitalize() + rng.choice(self._stops)
        return text.strip()


ENGLISH = _Language(ascii_lowercase, 9, " ", [". ", ". ", "? ", ".\n\n"], "Hello, ")
CHINESE = _Language([chr(0x4E00 + n) for n in range(3000)], 3, "", ["。", "，", "？", "。\n\n"], "你好，")


def label_of(text):
    """Returns the right answer for a ticket, which a scripted model can work out too."""
    return "yes" if zlib.crc32(text.encode()) % 2 else "no"


def tickets(count, characters, seed):
    """Yields rows for a case file. `characters` is the median length of their inputs."""
    rng = random.Random(seed)
    for _ in range(count):
        language = rng.choice([ENGLISH, ENGLISH, CHINESE])
        text = language.text(rng, max(10, characters * rng.lognormvariate(0, 0.5)))
        yield {"input": text, "expected": label_of(text), "channel": rng.choice(CHANNELS)}
