"""Submission of requests from their own threads."""

import asyncio
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from syclone.errors import InputError
from syclone.server.errors import APIError
from syclone.server.workers.engine_thread import EngineThread


class BlockedSubmissions:
    """Yields three handles, and blocks before the second until `finish` is called."""

    def __init__(self):
        self.handles, self.is_blocked, self._may_resume = [], threading.Event(), threading.Event()

    def __iter__(self):
        self.thread = threading.current_thread()
        for index in range(3):
            if index == 1:
                self.is_blocked.set()
                self._may_resume.wait()
            self.handles.append(mock.Mock())
            yield self.handles[-1]

    async def start(self, engine):
        self.task = asyncio.create_task(engine.submit_group(self))
        assert await asyncio.to_thread(self.is_blocked.wait, 60)
        return self

    def finish(self):
        """Return whether each submitted handle was closed."""
        self._may_resume.set()
        self.thread.join()
        return [handle.close.called for handle in self.handles]


def run_with_engine(function):
    async def run_and_close():
        model = SimpleNamespace(run_step=lambda: False, close=lambda: None, failure=None)
        engine = EngineThread(model)
        try:
            await function(engine)
        finally:
            await engine.close("the test has ended")

    asyncio.run(run_and_close())


def test_slow_submissions_block_no_other_and_stop_when_cancelled():
    async def run_submissions(engine):
        blocked = [await BlockedSubmissions().start(engine) for _ in range(40)]
        handle = mock.Mock()
        assert await engine.submit_group([handle]) == [handle]
        assert not handle.close.called
        for submissions in blocked:
            submissions.task.cancel()
            await asyncio.wait([submissions.task])
            assert submissions.finish() == [True, True]

    run_with_engine(run_submissions)


def test_close_fails_a_submission_without_waiting_for_its_thread():
    async def run_submissions(engine):
        submissions = await BlockedSubmissions().start(engine)
        await engine.close("shutting down")
        with pytest.raises(APIError, match="shutting down"):
            await submissions.task
        assert submissions.thread.daemon
        assert submissions.finish() == [True, True]

    run_with_engine(run_submissions)


def test_an_invalid_prompt_aborts_the_earlier_ones():
    handle = mock.Mock()

    def submit_prompts():
        yield handle
        raise InputError("the prompt is empty")

    async def run_submissions(engine):
        with pytest.raises(InputError, match="the prompt is empty"):
            await engine.submit_group(submit_prompts())
        assert handle.close.called

    run_with_engine(run_submissions)
