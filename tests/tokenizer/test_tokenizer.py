"""The GGUF tokenizer, against llama.cpp and on invalid input."""

import ctypes
import random
import unicodedata

import numpy as np
import pytest
from support.model_files import (
    CONTROL_TOKENS,
    SHARED_VOCAB_DIRECTORY,
    load_llama_cpp,
    make_random_texts,
    write_gguf,
    write_vocabulary,
)

from syclone.errors import InputError, ModelError
from syclone.tokenizer.added_tokens import TokenMatcher
from syclone.tokenizer.pretokenizers import PRE_TOKENIZERS
from syclone.tokenizer.tokenizer import Tokenizer

REAL_VOCABULARIES = ["deepseek-coder", "gpt-2", "llama-spm", "phi-3", "starcoder"]
CASED_PRE_TOKENIZERS = ["tekken", "pixtral", "gpt-4o", "llama4"]
TOKENIZER_MODELS = ["gpt2", "llama", "gemma4"]


@pytest.fixture
def make_tokenizer(tmp_path):
    def make_tokenizer(model="gpt2", **keys):
        return Tokenizer.from_gguf(write_vocabulary(tmp_path / "v.gguf", model, **keys))

    return make_tokenizer


def get_vocabulary_path(name):
    path = SHARED_VOCAB_DIRECTORY / f"{name}.gguf"
    if not path.exists():
        pytest.skip(f"{path} does not exist")
    return path


def assert_same_as_llama_cpp(path, count, keep_combining_marks=True):
    reference, tokenizer = load_llama_cpp(path, vocab_only=True), Tokenizer.from_gguf(path)
    names = [*list(tokenizer.control_tokens)[:16], "<think>", "</s>", "<｜fim▁hole｜>"]
    for index, text in enumerate(make_random_texts(count, names)):
        text = "".join(
            c for c in text if keep_combining_marks or not unicodedata.category(c).startswith("M")
        )
        add_special, parse_special = bool(index & 1), bool(index & 2)
        assert tokenizer.encode(text, add_special, parse_special) == reference.tokenize(
            text.encode(), add_special, parse_special
        )
    api, vocab = pytest.importorskip("llama_cpp"), reference._model.vocab
    buffer = ctypes.create_string_buffer(4096)
    for id in range(len(tokenizer)):
        size = api.llama_token_to_piece(vocab, id, buffer, len(buffer), 0, False)
        assert tokenizer.get_piece(id) == buffer[:size]
    stop_ids = {id for id in range(len(tokenizer)) if api.llama_vocab_is_eog(vocab, id)}
    assert tokenizer.stop_ids == stop_ids


@pytest.mark.parametrize("name", REAL_VOCABULARIES)
def test_published_texts_give_the_published_ids(name):
    path = get_vocabulary_path(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text(encoding="utf-8").split("\n")
    tokenizer = Tokenizer.from_gguf(path)
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special=False)
        assert ids == [int(id) for id in line.split()]
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", REAL_VOCABULARIES)
def test_real_vocabularies_match_llama_cpp(name):
    assert_same_as_llama_cpp(get_vocabulary_path(name), 1000)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_matches_llama_cpp(tmp_path, pre):
    assert_same_as_llama_cpp(
        write_vocabulary(tmp_path / "v.gguf", pre=pre), 200, pre not in CASED_PRE_TOKENIZERS
    )


@pytest.mark.parametrize("pre", CASED_PRE_TOKENIZERS)
def test_combining_marks_stay_in_their_word_unlike_in_llama_cpp(pre):
    words = PRE_TOKENIZERS[pre].build_pre_tokenizer().pre_tokenize_str("नमस्ते cafe\u0301s")
    assert [span for _, span in words] == [(0, 6), (6, 13)]


@pytest.mark.parametrize(
    "model, add_space_prefix", [("llama", True), ("llama", False), ("gemma4", False)]
)
def test_character_vocabularies_match_llama_cpp(tmp_path, model, add_space_prefix):
    path = write_vocabulary(tmp_path / "v.gguf", model, add_space_prefix=add_space_prefix)
    assert_same_as_llama_cpp(path, 400)


@pytest.mark.parametrize("model", TOKENIZER_MODELS)
def test_decode_inverts_encode(make_tokenizer, model):
    tokenizer = make_tokenizer(model)
    for text in make_random_texts(200, [*CONTROL_TOKENS, "\0"]):
        text = text.replace("▁", "")  # which SentencePiece cannot distinguish from a space
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("model", TOKENIZER_MODELS)
def test_control_tokens_are_parsed_only_on_request(make_tokenizer, model):
    tokenizer = make_tokenizer(model)
    end_id = tokenizer.control_tokens["<|im_end|>"]
    assert end_id not in tokenizer.encode("a<|im_end|>")
    assert tokenizer.encode("<|im_end|>", add_special=False, parse_special=True) == [end_id]
    assert tokenizer.encode("<think>", add_special=False) == [len(tokenizer) - 2]
    assert (tokenizer.get_piece(end_id), tokenizer.get_piece(end_id, special=True)) == (
        b"",
        b"<|im_end|>",
    )
    assert tokenizer.stop_ids == {end_id, tokenizer.eos_id}


def test_merges_cannot_produce_a_control_token(make_tokenizer):
    tokens = ["<unk>", "<s>", "</s>", "<", "s", ">", "<s"]
    tokenizer = make_tokenizer(
        "llama", tokens=tokens, token_type=[2, 3, 3, 1, 1, 1, 1], add_space_prefix=False
    )
    assert tokenizer.encode("<s>?", add_special=False) == [3, 4, 5, 0]


def test_gpt_oss_end_of_message_is_not_a_stop_token(make_tokenizer):
    tokens = ["<unk>", "<s>", "<|return|>", "<|end|>", "<|call|>"]
    assert make_tokenizer("llama", tokens=tokens).stop_ids == {2, 4}


def test_bos_and_eos_follow_the_file(make_tokenizer):
    assert make_tokenizer().encode("") == []
    assert make_tokenizer(pre="llama-bpe").encode("") == [0]
    assert make_tokenizer(add_bos_token=True, add_eos_token=True).encode("") == [0, 1]
    tokenizer = make_tokenizer(add_bos_token=True, bos_token_id=None, eos_token_id=10**6)
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.adds_bos) == (None, None, False)


@pytest.mark.parametrize(
    "model, pre", [*((model, "gpt-2") for model in TOKENIZER_MODELS), ("gpt2", "llama3")]
)
def test_partial_and_full_merge_tables_give_the_same_ids(make_tokenizer, model, pre):
    tokenizer, texts = make_tokenizer(model, pre=pre), make_random_texts(60)
    before = [tokenizer.encode(text) for text in texts]
    assert "_full_tokenizer" not in vars(tokenizer._algorithm)
    for _ in range(250):
        tokenizer.encode("a")
    assert "_full_tokenizer" in vars(tokenizer._algorithm)
    assert [tokenizer.encode(text) for text in texts] == before


def test_suppressed_tokens_are_read(make_tokenizer):
    assert make_tokenizer().suppressed_ids == set()
    assert make_tokenizer(suppress_tokens=[7, 9, 10**6]).suppressed_ids == {7, 9}


@pytest.mark.parametrize("model, pre", [("llama", None), ("gpt2", "qwen2"), ("gpt2", "gpt-4o")])
def test_long_runs_are_encoded(make_tokenizer, model, pre):
    tokenizer = make_tokenizer(model, pre=pre)
    text = "".join(character * 100_000 for character in " A<\n")
    assert tokenizer.decode(tokenizer.encode(text, parse_special=True)) == text


def test_incomplete_utf8_decodes_to_the_replacement_character(make_tokenizer):
    tokenizer = make_tokenizer("llama")
    assert tokenizer.decode(np.array(tokenizer.encode("a🦙")[:-1])) == "a\ufffd"


def test_invalid_input_is_rejected(make_tokenizer):
    tokenizer = make_tokenizer()
    with pytest.raises(InputError, match=r"character 1 is the lone surrogate U\+D83E"):
        tokenizer.encode("a\ud83e")
    with pytest.raises(InputError, match="a run of over 1,000,000"):
        tokenizer.encode(" " * 12_000_000)
    for id in (-1, len(tokenizer), 1.0):
        with pytest.raises(InputError, match="not a token id"):
            tokenizer.decode([id])


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"model": "bert"}, "tokenizer 'bert'"),
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"tokens": [1, 2]}, "tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "tokenizer.ggml.token_type"),
        ({"merges": None}, "tokenizer.ggml.merges"),
        ({"suppress_tokens": ["a"]}, "tokenizer.ggml.suppress_tokens"),
    ],
)
def test_invalid_vocabulary_error_names_the_key(make_tokenizer, keys, message):
    with pytest.raises(ModelError, match=rf"v\.gguf: .*{message}"):
        make_tokenizer(**keys)


@pytest.mark.parametrize(
    "keys", [{"merges": ["no such"]}, {"tokens": ["aaa"], "merges": ["aaa aaa"]}]
)
def test_corrupt_merges_are_rejected_when_the_full_table_is_built(make_tokenizer, keys):
    with pytest.raises(ModelError, match=r"v\.gguf: the merges are corrupt"):
        make_tokenizer(**keys).encode("a" * 500_000)


def test_file_without_a_tokenizer_is_rejected(tmp_path):
    with pytest.raises(ModelError, match=r"tokenizer\.ggml\.model is missing"):
        Tokenizer.from_gguf(write_gguf(tmp_path / "v.gguf"))


@pytest.mark.parametrize("model", TOKENIZER_MODELS)
def test_mutated_vocabulary_works_or_is_rejected(tmp_path, monkeypatch, model):
    monkeypatch.setattr("syclone.tokenizer.bpe._LOOKUP_BUDGET", 3000)  # enough for one text
    path, rng, outcomes = write_vocabulary(tmp_path / "v.gguf", model), random.Random(0), set()
    original = path.read_bytes()
    for _ in range(100):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            tokenizer = Tokenizer.from_gguf(path)
            for _ in range(2):
                outcomes.add(type(tokenizer.decode(tokenizer.encode("Hello, 🦙 <s>"))))
        except ModelError:
            outcomes.add(ModelError)
    assert outcomes == {str, ModelError}


def test_added_token_matching_is_leftmost_longest():
    matcher = TokenMatcher(["ab", "abc", "c", "."])
    assert matcher.split_text("aabcab.x") == ["a", "abc", "", "ab", "", ".", "x"]
    assert TokenMatcher([]).split_text("abc") == ["abc"]
