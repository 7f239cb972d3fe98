"""The regular expressions that split text into words before byte-level BPE, by model family."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizerSpec:
    """Each of `patterns` in turn splits the words that the previous one produced.

    With `ignore_merges`, a word that is in the vocabulary is not split further. `adds_bos` is the
    default of `tokenizer.ggml.add_bos_token`.
    """

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    adds_bos: bool = False

    def build_pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        """Return the splits, followed by the mapping from bytes to printable characters."""
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_GPT2 = r"'(?:s|t|re|ve|m|ll|d)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _make_uncased_pattern(digits: str, letters: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_WORD_PREFIX}[{letters}]+|{digits}|{symbols}|{_SPACES}"


def _make_cased_pattern(digits: str, suffix: str = "") -> str:
    # An uppercase letter starts a new word. As in llama.cpp, only ASCII letters have case. Unlike
    # in llama.cpp, combining marks stay in their word, as they did in training. Most Hindi
    # syllables have one.
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_WORD_PREFIX}{upper}*{lower}+{suffix}|{_WORD_PREFIX}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_FAMILIES = {
    ("gpt-2", "phi-2", "mpt", "olmo"): PreTokenizerSpec((_GPT2,)),
    ("smollm", "starcoder", "refact", "command-r"): PreTokenizerSpec((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizerSpec(
        (_make_uncased_pattern(_THREE_DIGITS),), ignore_merges=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizerSpec((_make_uncased_pattern(_THREE_DIGITS),)),
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "solar-open"): PreTokenizerSpec(
        (_make_uncased_pattern(_DIGIT),)
    ),
    ("qwen35",): PreTokenizerSpec((_make_uncased_pattern(_DIGIT, r"\p{L}\p{M}"),)),
    ("tekken", "pixtral"): PreTokenizerSpec(
        (_make_cased_pattern(_DIGIT),), ignore_merges=True, adds_bos=True
    ),
    ("gpt-4o", "llama4"): PreTokenizerSpec(
        (_make_cased_pattern(_THREE_DIGITS, _CONTRACTION + "?"),)
    ),
    ("deepseek-coder",): PreTokenizerSpec(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+", _DIGIT)
    ),
    ("default",): PreTokenizerSpec((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}

PRE_TOKENIZERS = {name: spec for names, spec in _FAMILIES.items() for name in names}
"""By the value of `tokenizer.ggml.pre`."""
