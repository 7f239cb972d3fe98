"""The protocol-neutral events of a worker, without HTTP."""

import asyncio
import pickle

import pytest
from support.scripted_model import create_user_messages

from syclone.chat.prefix_template import RolePrefixes
from syclone.chat.template import ChatTemplate
from syclone.server.events import StreamDelta, StreamEnd, StreamStart, Usage
from syclone.server.metrics import ModelMetrics
from syclone.server.requests import Conversation, GenerationRequest
from syclone.server.workers.local import LocalWorker
from syclone.server.workers.served_model import ServedModel

pytestmark = pytest.mark.xdist_group("server")
LOAD_OPTIONS = {"device": "cpu", "threads": 1, "ctx_size": 64, "batch_size": 32, "sequences": 2}


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def test_stream_and_result_agree_and_survive_pickling(scripted_model_path):
    async def collect_events(worker: LocalWorker, stream):
        options = {"temperature": 0, "top_logprobs": 1}
        request = GenerationRequest(
            Conversation(create_user_messages("!hello")), options, stream=stream
        )
        return [copy_by_pickling(e) async for e in worker.run_request(copy_by_pickling(request))]

    async def run_both_requests():
        worker = LocalWorker(LOAD_OPTIONS, str(scripted_model_path))
        try:
            return await collect_events(worker, True), await collect_events(worker, False)
        finally:
            await worker.close()

    (start, *deltas, end), [result] = asyncio.run(run_both_requests())
    assert start == StreamStart("scripted", [""])
    assert all(isinstance(delta, StreamDelta) for delta in deltas)
    assert end == StreamEnd(result.usage) and result.usage == Usage(8, 4)
    [choice], choice_deltas = result.choices, [delta.choices[0] for delta in deltas]
    text = "".join(token.text for delta in choice_deltas for token in delta.tokens)
    assert text == choice.reply.content == "Hello there, world!"
    assert [delta.finish_reason for delta in choice_deltas] == [None] * (len(deltas) - 1) + ["stop"]
    assert b"".join(choice.token_bytes[token.id] for token in choice.tokens).decode() == text


def test_role_prefixes_do_not_modify_the_model(scripted_model_path):
    metrics, prefixes = ModelMetrics(lambda: None), RolePrefixes("", "S", "U", "A")
    served = ServedModel(str(scripted_model_path), LOAD_OPTIONS, metrics, role_prefixes=prefixes)
    asyncio.run(served.engine.close("the test has ended"))
    assert isinstance(served.model.chat_processor.template, ChatTemplate)
