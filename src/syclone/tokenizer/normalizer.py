"""Unicode normalization. GGUF has no keys for it, so only syclone's converter writes these."""

import unicodedata
from collections.abc import Iterator
from typing import Literal

from tokenizers import normalizers

from syclone.errors import ModelError
from syclone.tokenizer.added_tokens import TokenMatcher
from syclone.tokenizer.vocabulary import TokenType, Vocabulary

FORMS_KEY = "tokenizer.syclone.normalization_forms"
"""The forms to apply in order, separated by spaces."""
NORMALIZED_TOKENS_KEY = "tokenizer.syclone.normalized_token_ids"
"""The user-defined tokens that are matched after normalization, instead of before it."""

type _Form = Literal["NFC", "NFD", "NFKC", "NFKD"]
UNICODE_FORMS: dict[str, _Form] = {"NFC": "NFC", "NFD": "NFD", "NFKC": "NFKC", "NFKD": "NFKD"}


class Normalizer:
    """Normalizes the text between added tokens. `token_ids` are the tokens that it matches."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        names = vocabulary.file.get_value(FORMS_KEY, str, "").split()
        if not set(names) <= UNICODE_FORMS.keys():
            raise ModelError(f"{vocabulary.file.path}: {FORMS_KEY} = {names} is not supported")
        self._forms = [UNICODE_FORMS[name] for name in names]
        self.token_ids = vocabulary.get_id_set(NORMALIZED_TOKENS_KEY)
        self._ids = {
            self._normalize_text(token): id
            for token, id in vocabulary.get_tokens_of_type(TokenType.USER_DEFINED).items()
            if id in self.token_ids
        }
        self._matcher = TokenMatcher(self._ids)

    def normalize_and_split(self, text: str) -> Iterator[str | int]:
        """Yield the ids of `token_ids` in the normalized `text`, and the text between them."""
        text = self._normalize_text(text)
        for index, part in enumerate(self._matcher.split_text(text) if self._ids else [text]):
            if part:
                yield self._ids[part] if index % 2 else part

    def _normalize_text(self, text: str) -> str:
        for form in self._forms:
            # Python's check is faster, but its Unicode version is newer than that of the library,
            # which the model was trained with.
            if not unicodedata.is_normalized(form, text):
                text = getattr(normalizers, form)().normalize_str(text)
        return text
