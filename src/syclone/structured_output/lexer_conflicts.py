"""Finds the terminals of a grammar that llguidance's greedy lexer would match too far.

The lexer ends a terminal only when no terminal can continue with the next byte, and never
backtracks. If `L` matches `w`, the character `c` can follow `L`, and `M` can start with `wc`, then
`M` hides a valid parse and must be split. The analysis may split more terminals than necessary.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

type CharacterSet = int
"""Bits 0 to 127 are the ASCII characters, and bit 128 stands for all others."""

_MAX_STEPS = 500_000
_NON_ASCII = 128
_RANGE = re.compile(r"\\x\{(\w+)\}-\\x\{(\w+)\}")


class _StepLimitError(Exception):
    pass


@dataclass
class _Definition:
    alternatives: list[list[str]]
    is_optional: bool = False
    is_repeated: bool = False


@dataclass
class _Automaton:
    """A Glushkov automaton: each state is one occurrence of a character class."""

    characters: list[CharacterSet] = field(default_factory=list)
    successors: list[set[int]] = field(default_factory=list)
    initial: set[int] = field(default_factory=set)
    final: set[int] = field(default_factory=set)


def split_literal(token: str) -> list[str]:
    """Return a Lark literal for each character of `token`; `[token]` if it has fewer than two."""
    text = json.loads(token) if token[0] == '"' else ""
    return list(map(json.dumps, text)) if len(text) > 1 else [token]


def find_safe_terminals(rules: Mapping[str, list[str]], regular: Collection[str]) -> set[str]:
    """Return the rules and literals that can each be one terminal without changing the language.

    `rules` maps `@name` to Lark tokens and such names. Only the rules in `regular` are candidates.
    """
    if "@root" in regular:
        return {"@root"}
    try:
        return _ConflictAnalysis(rules).find_safe_terminals(regular)
    except (_StepLimitError, RecursionError):
        return set()


class _ConflictAnalysis:
    def __init__(self, rules: Mapping[str, list[str]]) -> None:
        self._step_count = 0
        self._definitions: dict[str, _Definition] = {}
        self._first: defaultdict[str, CharacterSet] = defaultdict(int)
        self._follow: defaultdict[str, CharacterSet] = defaultdict(int)
        self._nullable = {'""'}
        self._automata: dict[str, _Automaton] = {}
        for name, tokens in rules.items():
            self._definitions[name] = self._parse_group(iter(tokens))
        while self._propagate_character_sets():
            pass

    def _count_steps(self, step_count: int = 1) -> None:
        self._step_count += step_count
        if self._step_count > _MAX_STEPS:
            raise _StepLimitError

    def _add_definition(self, definition: _Definition) -> str:
        self._definitions[name := f"#{len(self._definitions)}"] = definition
        return name

    def _parse_group(self, tokens: Iterator[str]) -> _Definition:
        alternatives: list[list[str]] = [[]]
        while (token := next(tokens, ")")) != ")":
            self._count_steps()
            sequence = alternatives[-1]
            if token == "|":
                alternatives.append([])
            elif token == "(":
                sequence.append(self._add_definition(self._parse_group(tokens)))
            elif token[0] in "*+?{":  # A counted repetition is widened to an unbounded one.
                is_optional = token in "*?" or bool(re.match(r"\{0+[,}]", token))
                repetition = _Definition([[sequence.pop()]], is_optional, token != "?")
                sequence.append(self._add_definition(repetition))
            else:
                sequence.append(token)
                self._register_token(token)
        return _Definition(alternatives)

    def _register_token(self, token: str) -> None:
        if token[0] == "@" or token in self._definitions:
            return
        self._count_steps(len(token) // 4)
        if len(characters := split_literal(token)) > 1:
            self._definitions[token] = _Definition([characters])
        for character in set(characters):
            self._first[character] = _parse_character_set(character)

    def _propagate_character_sets(self) -> bool:
        """Run one round of the FIRST and FOLLOW equations. Return whether any set has grown."""
        first, follow, nullable = self._first, self._follow, self._nullable
        previous = dict(first), dict(follow), len(nullable)
        definitions = list(self._definitions.items())
        for name, definition in definitions + definitions[::-1]:
            for sequence in definition.alternatives:
                self._count_steps(len(sequence))
                after = follow[name] | (first[name] if definition.is_repeated else 0)
                suffix_first, is_suffix_nullable = 0, True
                for symbol in reversed(sequence):
                    follow[symbol] |= suffix_first | (after if is_suffix_nullable else 0)
                    suffix_first = first[symbol] | (suffix_first if symbol in nullable else 0)
                    is_suffix_nullable &= symbol in nullable
                first[name] |= suffix_first
                if is_suffix_nullable or definition.is_optional:
                    nullable.add(name)
        return previous != (first, follow, len(nullable))

    def find_safe_terminals(self, regular: Collection[str]) -> set[str]:
        candidates = {*regular, *(name for name in self._definitions if name[0] == '"')}
        while True:
            terminals = self._list_terminals(candidates)
            splittable = [name for name in terminals if name in candidates]
            self._count_steps(len(terminals) * len(splittable) // 16)
            conflicting = {
                longer
                for longer in splittable
                if any(
                    self._has_conflict(shorter, longer)
                    for shorter in terminals
                    if self._first[shorter] & self._first[longer]
                )
            }
            if not conflicting:
                return set(splittable)
            candidates -= conflicting

    def _list_terminals(self, candidates: set[str]) -> list[str]:
        terminals, visited, pending = [], {"@root"}, ["@root"]
        while pending:
            if (name := pending.pop()) in candidates or name not in self._definitions:
                terminals.append(name)
                continue
            for sequence in self._definitions[name].alternatives:
                self._count_steps(len(sequence))
                pending += sorted(set(sequence) - visited)
                visited.update(sequence)
        return terminals

    def _has_conflict(self, shorter_name: str, longer_name: str) -> bool:
        shorter, longer = self._get_automaton(shorter_name), self._get_automaton(longer_name)
        follow, visited, pending = (
            self._follow[shorter_name],
            set(),
            [(shorter.initial, longer.initial)],
        )
        while pending:
            left_states, right_states = pending.pop()
            self._count_steps(1 + len(left_states) * len(right_states) // 4)
            for left in left_states:
                for right in right_states:
                    if (
                        not shorter.characters[left] & longer.characters[right]
                        or (left, right) in visited
                    ):
                        continue
                    visited.add((left, right))
                    successors = longer.successors[right]
                    if left in shorter.final and any(
                        longer.characters[s] & follow for s in successors
                    ):
                        return True
                    pending.append((shorter.successors[left], successors))
        return False

    def _get_automaton(self, name: str) -> _Automaton:
        if name not in self._automata:
            automaton = self._automata[name] = _Automaton()
            automaton.initial, automaton.final = self._add_states(automaton, name)
        return self._automata[name]

    def _add_states(self, automaton: _Automaton, name: str) -> tuple[set[int], set[int]]:
        """Add one occurrence of the symbol `name`, and return its initial and final states."""
        self._count_steps()
        if not (definition := self._definitions.get(name)):
            state = len(automaton.characters)
            automaton.characters.append(self._first[name])
            automaton.successors.append(set())
            return {state}, {state}
        initial: set[int] = set()
        final: set[int] = set()
        for sequence in definition.alternatives:
            ends: set[int] = set()
            is_prefix_nullable = True
            for symbol in sequence:
                starts, symbol_ends = self._add_states(automaton, symbol)
                self._connect_states(automaton, ends, starts)
                initial |= starts if is_prefix_nullable else set()
                is_prefix_nullable &= symbol in self._nullable
                ends = symbol_ends | ends if symbol in self._nullable else symbol_ends
            final |= ends
        if definition.is_repeated:
            self._connect_states(automaton, final, initial)
        return initial, final

    def _connect_states(self, automaton: _Automaton, sources: set[int], targets: set[int]) -> None:
        self._count_steps(len(sources) * (1 + len(targets) // 16))
        for state in sources:
            automaton.successors[state] |= targets


def _parse_character_set(token: str) -> CharacterSet:
    """`token` is a Lark literal of at most one character, a character class, or the wildcard."""
    if token[0] == '"':
        return sum(1 << min(ord(character), _NON_ASCII) for character in json.loads(token))
    members = 0
    for bounds in _RANGE.findall(token):
        low, high = (min(int(bound, 16), _NON_ASCII) for bound in bounds)
        members |= (2 << high) - (1 << low)
    if token.startswith("/[\\"):
        return members
    return ~members & ((1 << _NON_ASCII) - 1) | 1 << _NON_ASCII
