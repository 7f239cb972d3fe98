"""Runs llguidance's compiler on a large stack, and checks schemas with it."""

import functools
import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from syclone.errors import InputError
from syclone.structured_output.lark import create_json_spec, summarize_error
from syclone.structured_output.schema_rewrite import Schema

_STACK_BYTES = 128 << 20
"""llguidance uses about 5 KB of stack for each link in a chain of rules or references."""
_STACK_SIZE_LOCKS: dict[int, threading.Lock] = {}
"""By process id: a forked child must not wait for a lock that a thread of its parent held."""


def run_with_large_stack[T](function: Callable[[], T]) -> T:
    """A grammar within the size limits can overflow a default stack and crash the process.

    Each call has its own thread, so it waits for no other call, and also works after a fork.
    """
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # A Rust panic is not an `Exception`.
            future.set_exception(error)

    with _STACK_SIZE_LOCKS.setdefault(os.getpid(), threading.Lock()):
        previous_size = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run_function, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(previous_size)
    return future.result()


def find_schema_problem(schema: Schema) -> str:
    """Return the reason why `schema` cannot be enforced, or an empty string if it can."""
    return _validate_schema(json.dumps(schema))


@functools.lru_cache(256)
def _validate_schema(encoded_schema: str) -> str:
    from llguidance import LLMatcher

    try:
        grammar = json.dumps({"grammars": [create_json_spec(json.loads(encoded_schema))]})
    except InputError as error:
        return summarize_error(str(error.__cause__))
    _, problems = run_with_large_stack(lambda: LLMatcher.validate_grammar_with_warnings(grammar))
    return summarize_error("\n".join(problems))
